from torch_npu._C import state


def get_cann_version(module="CANN"):
    """The real one answers "" for a module that it doesn't know, and when CANN has no such query."""
    return state.cann if module == "CANN" else ""

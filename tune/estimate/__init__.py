"""The modelled time of a whole call. `attention` and `selection` choose what to run of it, and `call` adds it up."""

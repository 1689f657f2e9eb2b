import os


def closed_pipe(buffering):
    """A stream whose reader has gone, as after `| head -1`."""
    reading, writing = os.pipe()
    os.close(reading)
    return open(writing, "w", buffering)

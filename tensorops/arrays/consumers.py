"""Which framework's stream takes a DeviceArray through DLPack, so that its memory can be freed after that stream."""

import sys


def keeper_of(stream: int, device: int) -> object | None:
    """An object that keeps the stream's handle valid while it lives, if the stream is PyTorch's or CuPy's current one.

    The protocol passes only a number, and using the handle of a stream that has been destroyed can crash the process.
    """
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized() and (own := torch.cuda.current_stream(device)).cuda_stream == stream:
        return own
    if cupy and (own := cupy.cuda.get_current_stream(device)).ptr == stream:
        return own
    return None

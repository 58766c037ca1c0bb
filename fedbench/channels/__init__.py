"""What a reply becomes on its way to the server, a file each."""

from fedbench.channels.base import Channel
from fedbench.channels.quantized import Quantized
from fedbench.channels.top_k import TopK
from fedbench.utils.errors import FedbenchError

PLAIN, MASKED = "plain", "masked"


def channel_of(name: str) -> Channel | None:
    """Return the channel of this name, or None where nothing is compressed.

    Masks are the runtime's work, because they take an exchange of keys.
    """
    kind, _, share = str(name).partition(":")
    if name in (PLAIN, MASKED):
        return None
    if name == "int8":
        return Quantized()
    if kind == "topk" and share.replace(".", "", 1).isdecimal() and 0 < float(share) <= 1:
        return TopK(float(share))
    raise FedbenchError(
        f"channel must be plain, masked, int8, or topk with a share up to 1, as in topk:0.1. It is {name!r}."
    )

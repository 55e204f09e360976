"""The whole %%tensor_compare magic on a distilgpt2 forward at 128 tokens."""

import warnings

from common import DISTILGPT2, cell, extra_megabytes, peer, ratio, row, seconds, start_shell

shell = start_shell()
cell(shell, DISTILGPT2 + "import copy\nwide = copy.deepcopy(model).double()")()
MAGIC = "%%tensor_compare --devices cpu --dtypes {}\nlogits = model(ids).logits"
ours, plain = seconds(
    cell(shell, MAGIC.format("float32")), cell(shell, "wide(ids).logits; model(ids).logits;"), repeats=5
)
ratio("`--dtypes float32`", ours, plain, "plain float64 and float32 runs together")

# "cpu:N" names the same processor, which gives any number of variants of equal size.
for variants in (1, 5):
    devices = ",".join(f"cpu:{i}" for i in range(variants))
    work = cell(shell, MAGIC.format("float32").replace("cpu", devices))
    row(f"Peak extra memory, {variants} float32 variant{'s' * (variants > 1)}", f"{extra_megabytes(work):,.0f} MB")


def bisect() -> str:
    cell(shell, "from torchlens.debug import bisect_precision")()
    (taken,) = seconds(cell(shell, "bisect_precision(model, ids);"), repeats=2)
    return f"{taken / plain:.1f}x those plain runs"


warnings.simplefilter("ignore")
peer("torchlens's `bisect_precision`", bisect)

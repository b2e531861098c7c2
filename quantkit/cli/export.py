from pathlib import Path
from typing import Annotated

from typer import Option

from quantkit.cli.common import Model, Overwrite, TrustRemoteCode, print_rows


def export(
    model: Model,
    to: Annotated[str, Option(help="compressed-tensors, which vLLM and SGLang read, or dense.")],
    output: Annotated[Path | None, Option(help="The folder to write.", show_default="./<model>-<to>")] = None,
    dtype: Annotated[str | None, Option(help="Of dense weights.", show_default="bfloat16")] = None,
    overwrite: Overwrite = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write a quantised model as a checkpoint that needs no quantkit."""
    from quantkit import exchange

    written = exchange.export(model, to, output, dtype=dtype, overwrite=overwrite, trust_remote_code=trust_remote_code)
    print_rows([("Wrote", str(written))])

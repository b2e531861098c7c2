from pathlib import Path
from typing import Annotated

from typer import Option

from quantkit.cli.common import Model, Overwrite, TrustRemoteCode, print_rows


def import_(
    model: Model,
    output: Annotated[Path | None, Option(help="The folder to write.", show_default="./<model>-quantkit")] = None,
    overwrite: Overwrite = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Convert a GPTQ, AWQ or compressed-tensors checkpoint, without quantising it again."""
    from quantkit import exchange

    summary = exchange.import_checkpoint(model, output, overwrite=overwrite, trust_remote_code=trust_remote_code)
    print_rows([("Wrote", str(summary.output)), *summary.rows()])
    print(f"\n{summary.usage(str(summary.output))}")

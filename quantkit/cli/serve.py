import runpy
import sys
from typing import Annotated

from typer import Context, Option

from quantkit.cli.common import Model, TrustRemoteCode
from quantkit.errors import QuantKitError

INSTALL = "serving needs a few more packages: pip install 'transformers[serving]'"


def serve(
    context: Context,
    model: Model,
    host: Annotated[str, Option(help="The address to listen on. The server asks for no password.")] = "localhost",
    port: Annotated[int, Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Answer OpenAI-style requests with one model. Other options go to `transformers serve`."""
    from transformers.utils.import_utils import is_serve_available

    from quantkit.checkpoint.contents import read_contents
    from quantkit.checkpoint.hub import locate

    if model.startswith("-"):  # an option that is not known here, and so is taken for an argument
        raise QuantKitError(f"name the model first: quantkit serve MODEL {model} ...")
    if not is_serve_available():
        raise QuantKitError(INSTALL)
    read_contents(locate(model))  # names a fault in one line, which the server does not
    options = ["--host", host, "--port", str(port), *["--trust-remote-code"] * trust_remote_code, *context.args]
    sys.argv = ["transformers", "serve", *options, "--", model]
    runpy.run_module("quantkit._transformers", run_name="__main__", alter_sys=True)

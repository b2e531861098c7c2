from dataclasses import asdict
from typing import Annotated

from typer import Option

from quantkit.cli.common import (
    Context,
    Data,
    Device,
    Dtype,
    Json,
    Model,
    TrustRemoteCode,
    Windows,
    print_json,
    print_rows,
    progress_bar,
)


def perplexity(
    model: Model,
    data: Data = "wikitext2",
    context: Context = 1024,
    windows: Windows = 16,
    reference: Annotated[str | None, Option(metavar="MODEL", help="Add KL and top-1 agreement with this one.")] = None,
    json: Json = False,
    device: Device = None,
    dtype: Dtype = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Measure how well a model predicts text, and how closely it follows another."""
    from quantkit.errors import QuantKitError
    from quantkit.evaluate.quality import cut_windows, score
    from quantkit.hf import load
    from quantkit.text import read_tokens

    tokenizer = load.load_tokenizer(model, trust_remote_code)
    if reference and load.load_tokenizer(reference, trust_remote_code).get_vocab() != tokenizer.get_vocab():
        raise QuantKitError(f"{reference} has another vocabulary than {model}")
    cut = cut_windows(read_tokens(data, tokenizer, context * windows, split="test"), context)
    loaded = load.load_model(model, device, dtype, trust_remote_code)
    load.check_length(loaded, len(cut[0]))
    original = load.load_model(reference, device, dtype, trust_remote_code) if reference else None
    with progress_bar() as bar:
        result = score(loaded, bar.track(cut, description="scoring"), original)

    if json:
        print_json(asdict(result))
        return
    rows = [("Tokens", f"{result.tokens:,}"), ("Perplexity", f"{result.perplexity:.2f}")]
    if reference:
        rows += [
            ("Reference", f"{result.reference_perplexity:.2f}"),
            ("KL", f"{result.kl:.4f}"),
            ("Top-1 agreement", f"{result.top1_agreement:.1%}"),
        ]
    print_rows(rows)

from dataclasses import asdict
from typing import Annotated

from typer import Option

from quantkit.cli.common import Device, Dtype, Json, Model, TrustRemoteCode, print_json, print_rows


def bench(
    model: Model,
    batch: Annotated[int, Option(min=1, max=4096, help="Sequences at a time.")] = 1,
    prompt_tokens: Annotated[int, Option(min=1, max=2**20, help="The length of each prompt.")] = 128,
    new_tokens: Annotated[int | None, Option(min=8, help="To generate.", show_default="256; on a CPU, 32")] = None,
    repeats: Annotated[int, Option(min=1, help="Timed runs, of which the median counts.")] = 3,
    json: Json = False,
    device: Device = None,
    dtype: Dtype = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Measure tokens a second in prefill and in decode, peak memory and memory bandwidth."""
    from quantkit.checkpoint.summary import size
    from quantkit.evaluate.speed import measure
    from quantkit.hf import load

    loaded = load.load_for_generation(model, device, dtype, trust_remote_code)
    new_tokens = new_tokens or (32 if loaded.device.type == "cpu" else 256)
    load.check_length(loaded, prompt_tokens + new_tokens)
    speed = measure(loaded, batch, prompt_tokens, new_tokens, repeats)
    if json:
        print_json(asdict(speed))
        return
    print_rows(
        [
            ("Run", f"{speed.device}, batch {batch}, {prompt_tokens} prompt and {new_tokens} new tokens"),
            ("Prefill", f"{speed.prefill_tokens_per_second:,.0f} tokens/s, {speed.first_token_seconds * 1e3:.1f} ms"),
            ("Decode", f"{speed.decode_tokens_per_second:,.1f} tokens/s"),
            ("Bandwidth", f"{speed.gigabytes_per_second:,.1f} GB/s, for {size(speed.weight_bytes)} of weights a step"),
            ("Peak memory", size(speed.peak_memory_bytes)),
            ("First call", f"{speed.first_call_seconds:.1f} s"),
        ]
    )

from typing import Annotated

from typer import Argument, Option

from quantkit.cli.common import Device, Dtype, Model, TrustRemoteCode


def generate(
    model: Model,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="A message to a chat model, or text to continue.")],
    max_new_tokens: Annotated[int, Option(min=1, help="Stop after this many tokens.")] = 256,
    temperature: Annotated[float | None, Option(min=0, help="0 is greedy.", show_default="the model's own")] = None,
    seed: Annotated[int | None, Option(min=0, max=2**32 - 1, help="Makes sampling repeatable.")] = None,
    raw: Annotated[bool, Option("--raw", help="Do not use the chat template.")] = False,
    device: Device = None,
    dtype: Dtype = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Stream a model's answer to a prompt."""
    import transformers

    from quantkit.hf import load

    tokenizer = load.load_tokenizer(model, trust_remote_code)
    tokens = load.encode_prompt(tokenizer, prompt, chat=not raw)
    loaded = load.load_for_generation(model, device, dtype, trust_remote_code)
    load.check_length(loaded, tokens.shape[1] + max_new_tokens)

    sampling: dict[str, object] = {} if temperature is None else {"do_sample": temperature > 0}
    if temperature:
        sampling["temperature"] = temperature
    if seed is not None:
        transformers.set_seed(seed)
    tokens = tokens.to(loaded.device)
    loaded.generate(
        tokens,
        attention_mask=tokens.new_ones(tokens.shape),
        max_new_tokens=max_new_tokens,
        streamer=transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        **sampling,
    )

"""What each method does at each effort."""

from dataclasses import dataclass, replace

from quantkit.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class Settings:
    tokens: int  # to calibrate on
    sensitivity_tokens: int  # of those, for the sweep that measures what each output's errors cost; 0 for no sweep
    follow_drift: bool  # quantise a block's layers in turn, and aim them at the original model's stream
    passes: int = 3  # of GPTQ, at most; with 0, weights are rounded to nearest
    sweeps: int = 0  # of coordinate descent, at most
    awq: bool = False


EFFORTS = {
    "fast": Settings(tokens=2**12, sensitivity_tokens=2**10, follow_drift=False),
    "default": Settings(tokens=2**15, sensitivity_tokens=2**13, follow_drift=True),
    "best": Settings(tokens=2**16, sensitivity_tokens=2**14, follow_drift=True, sweeps=4),
}


def settings_for(recipe: Recipe) -> Settings:
    settings = EFFORTS[recipe.effort]
    settings = replace(settings, tokens=recipe.calibration_tokens or settings.tokens)
    if recipe.method == "auto":
        return settings
    textbook = replace(settings, sensitivity_tokens=0, follow_drift=False, sweeps=0)
    return replace(textbook, passes=0, awq=True) if recipe.method == "awq" else textbook

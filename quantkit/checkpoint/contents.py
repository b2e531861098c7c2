"""What a checkpoint holds, from its config and its files' headers alone."""

from pathlib import Path
from typing import Any

from quantkit.checkpoint.manifest import METHOD, Manifest
from quantkit.checkpoint.shards import CONFIG, Shards, read_json, weight_files


def read_contents(folder: Path) -> dict[str, Any]:
    """A checkpoint of quantkit's is validated on the way."""
    config, shards = read_json(folder / CONFIG), Shards(weight_files(folder))
    stored = config.get("quantization_config")
    contents = {
        "architectures": config.get("architectures") or [],
        "quant_method": stored.get("quant_method") if isinstance(stored, dict) else None,
        "bytes": shards.nbytes,
    }
    if not isinstance(stored, dict) or contents["quant_method"] != METHOD:
        return contents | {"layers": {}}
    manifest = Manifest.from_dict(stored)
    manifest.check(shards.headers)
    return contents | {
        "dense_bytes": shards.nbytes - manifest.nbytes,
        "bits": manifest.bits,
        "version": stored["version"],
        "recipe": manifest.recipe,
        "layers": {
            name: stored["layers"][name] | {"bytes": layer.nbytes, "bits": 8 * layer.nbytes / layer.weights}
            for name, layer in manifest.layers.items()
        },
    }

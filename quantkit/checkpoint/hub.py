"""Find a model by its folder or by its name on the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils import disable_progress_bars

from quantkit.checkpoint.shards import CONFIG
from quantkit.checkpoint.writer import COMPANIONS
from quantkit.errors import QuantKitError

WEIGHTS = (("model.safetensors", "model*-of-*.safetensors"), ("pytorch_model.bin", "pytorch_model-*.bin"))


def locate(model: str | Path, weights: bool = True) -> Path:
    """The folder of a model. A hub name is downloaded to the hub's cache; without `weights`, only its small files."""
    path = Path(model).expanduser()
    if not path.exists():
        with disable_progress_bars():
            path = _download(str(model), COMPANIONS)
        for patterns in WEIGHTS if weights else ():
            _download(str(model), patterns)
            if any(file for pattern in patterns for file in path.glob(pattern)):
                break
    if not (path / CONFIG).is_file():
        raise QuantKitError(f"{model} is not a model folder: it has no {CONFIG}")
    return path


def name_of(model: str | Path) -> str:
    """The last part of a folder's or a hub model's name."""
    return Path(model).resolve().name if Path(model).exists() else Path(model).name


def _download(name: str, patterns: Sequence[str]) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=["onnx/*", "original/*"]))
    except errors.HFValidationError:
        raise QuantKitError(f"there is no folder {name}") from None
    except errors.GatedRepoError:
        raise QuantKitError(f"{name} is gated: accept its terms on the hub, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise QuantKitError(f"{name} is neither a folder nor a model on the hub that you have access to") from None
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        if cached := getattr(error, "snapshot_path", None):  # transformers caches no model card and no licence
            return Path(cached)
        raise QuantKitError(f"{name} is no folder and not cached, and cannot be reached on the hub") from None
    except errors.HfHubHTTPError as error:
        raise QuantKitError(f"the hub refused {name} with status {error.response.status_code}") from None

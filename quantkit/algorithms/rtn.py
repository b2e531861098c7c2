"""Rounding to nearest, without data but for what the weights themselves tell of the size of each input."""

from collections.abc import Callable

from torch import Tensor
from transformers import PreTrainedModel

from quantkit.hf.families import Feed, find_feeds
from quantkit.hf.layers import Layer
from quantkit.hf.structure import find_blocks
from quantkit.method import Job, Method


class DataFree(Method):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.guess = Guess(job.source.model, job.layers, lambda key: job.source.model.get_parameter(key).data)

    def importance(self, name: str) -> Tensor | None:
        return self.guess.energy(name)


class Guess:
    """A layer's inputs as they would be if every norm gave white noise before its gain."""

    def __init__(self, model: PreTrainedModel, layers: dict[str, Layer], read: Callable[[str], Tensor]) -> None:
        """`read` gives a dense tensor by its name in the state dict."""
        self.config, self.layers, self.read = model.config.get_text_config(), layers, read
        feeds = [feed for block in find_blocks(model) for feed in find_feeds(model, block)]
        self.feeds: dict[str, Feed] = {reader: feed for feed in feeds for reader in feed.readers}

    def energy(self, name: str) -> Tensor | None:
        """The mean square of each of a layer's inputs, [K], up to a factor. None where nothing is known."""
        feed = self.feeds.get(name)
        if feed is None:
            return None
        if feed.source not in self.layers:
            energy = (self.read(f"{feed.source}.weight").float() + feed.offset).square()
        else:
            channels = feed.channels(self.layers[name].shape[1], self.config)
            energy = self._output(feed.source)[-int(channels.max()) - 1 :][channels]
            energy = energy * self._output(feed.gate) if feed.gate else energy
        return energy + 0.01 * energy.median()  # a guess is not sure enough to write a channel off

    def _output(self, name: str) -> Tensor:
        layer, inputs = self.layers[name], self.energy(name)
        squares = layer.as_matrix(self.read(layer.key)).float().square()
        return squares.sum(1) if inputs is None else squares @ inputs

"""Whisper's and wav2vec 2.0's encoders, from waveforms of any length to their mean frames.

The library's own ``forward`` will not do: Whisper's takes exactly thirty seconds, and in wav2vec
2.0's a clip's padding changes its features. So these classes call the library's layers, with masks.
Their preprocessing is written in torch, so that an export includes it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Buffer
from torch.nn.utils import parametrize

from metalearn.core.hubs import optional_library
from metalearn.core.kernels import kernels_suspended
from metalearn.core.trees import concatenated, map_tensors, tensors_in
from metalearn.tasks.sounds.format import clip_lengths

#: Wider batches run one window at a time, since attention's memory grows with the width's square.
_WIDEST_BATCH = 64_000


class SoundEncoder(torch.nn.Module, ABC):
    """Encodes a clip in windows, and averages the frames of all of them.

    A subclass is built from the model of transformers, and from the values of ``extractor_keys`` in
    that model's own feature extractor.

    Attributes:
        window: The most samples that are encoded together.
        least: A shorter window is filled with silence up to this many samples.
        stride: The samples from one frame to the next.
    """

    extractor_keys: ClassVar[tuple[str, ...]]
    window: int
    least: int
    stride: int
    layers: torch.nn.ModuleList
    final_norm: torch.nn.Module

    @abstractmethod
    def embed(self, windows: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The first layer's input (N, frames, width), and how many of the frames each row has."""

    def forward(self, waveforms: Tensor) -> dict[str, object]:
        """Return what a text encoder does, with each layer's mean frame as the only token."""
        # The stand-ins for torch's layers serve only derivatives, and slow a short clip down.
        with nullcontext() if torch.is_grad_enabled() else kernels_suspended():
            lengths = clip_lengths(waveforms)
            if torch.compiler.is_exporting():
                sums, counts = self._all_windows_at_once(waveforms, lengths)
            elif waveforms.shape[1] <= min(self.window, _WIDEST_BATCH):
                sums, counts = self._summed_frames(waveforms, lengths)
            else:
                sums, counts = concatenated(list(map(self._window_by_window, waveforms, lengths)))
        states = (sums / counts.unsqueeze(2)).split(1, 1)
        return {"last_hidden_state": states[-1], "hidden_states": states}

    def _window_by_window(self, clip: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        windows = clip[None, : int(length)].split(self.window, 1)
        parts = [self._summed_frames(each, length.new_tensor([each.shape[1]])) for each in windows]
        return map_tensors(lambda part: part.sum(0, keepdim=True), concatenated(parts))

    def _all_windows_at_once(self, waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The same without a loop, which an export cannot hold."""
        count, width = waveforms.shape
        # With only one candidate in its example, an export would assume that it always has one.
        candidates = torch.arange(width // self.window + 2) * self.window
        clips, numbers = (candidates < lengths.unsqueeze(1)).nonzero().unbind(1)
        size, starts = min(width, self.window), numbers * self.window
        places = starts.unsqueeze(1) + torch.arange(size)
        windows = F.pad(waveforms, (0, size))[clips.unsqueeze(1), places]
        sums, counts = self._summed_frames(windows, (lengths[clips] - starts).clamp(max=size))
        is_own = (clips == torch.arange(count).unsqueeze(1)).to(sums.dtype)
        return (is_own @ sums.flatten(1)).unflatten(1, sums.shape[1:]), is_own @ counts

    def _summed_frames(self, windows: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The sums of each window's frames (N, layers + 1, width), and their number (N, 1)."""
        steps = (max(windows.shape[1], self.least) + self.stride - 1) // self.stride
        windows = F.pad(windows, (0, steps * self.stride - windows.shape[1]))
        hidden, frames = self.embed(windows, lengths.clamp(min=self.least))
        is_visible = _mask(frames, hidden.shape[1])
        bias = ((1 - is_visible.to(hidden.dtype)) * torch.finfo(hidden.dtype).min)[:, None, None]
        # The silence that fills a short window is attended to, but is no part of the mean.
        own = torch.minimum(frames, (lengths + self.stride - 1) // self.stride)
        weights, sums = _mask(own, hidden.shape[1]).to(hidden.dtype).unsqueeze(2), []
        for layer in self.layers:
            sums.append((hidden * weights).sum(1))
            hidden = next(tensors_in(layer(hidden, attention_mask=bias)))
        sums.append((self.final_norm(hidden) * weights).sum(1))
        return torch.stack(sums, 1), weights.sum(1)


class WhisperEncoder(SoundEncoder):
    """A clip is padded to one second, not to thirty, and gets the first of the positions."""

    extractor_keys = ("sampling_rate", "feature_size", "n_fft", "hop_length")

    def __init__(self, network: Any, extractor: Mapping[str, int]) -> None:
        super().__init__()
        own = network.encoder
        self.conv1, self.conv2, self.positions = own.conv1, own.conv2, own.embed_positions
        self.layers, self.final_norm = own.layers, own.layer_norm
        self.hop, size = extractor["hop_length"], extractor["n_fft"]
        self.stride = 2 * self.hop
        self.window = own.max_source_positions * self.stride
        self.least = min(extractor["sampling_rate"], self.window)
        # The transform as a real matrix, since ONNX has no complex numbers.
        basis = torch.fft.rfft(torch.hann_window(size, dtype=torch.float64).diag())
        filters = optional_library("transformers").WhisperFeatureExtractor(**extractor).mel_filters
        self.fourier = Buffer(torch.cat([basis.real, basis.imag], 1).float(), persistent=False)
        self.mel_filters = Buffer(torch.tensor(filters).repeat(2, 1).float(), persistent=False)

    def embed(self, windows: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        frames = (lengths + self.stride - 1) // self.stride
        spectrum = self.log_mel(windows, 2 * frames)
        hidden = F.gelu(self.conv2(F.gelu(self.conv1(spectrum)))).transpose(1, 2).contiguous()
        return hidden + self.positions(torch.arange(hidden.shape[1], device=frames.device)), frames

    def log_mel(self, windows: Tensor, steps: Tensor) -> Tensor:
        """The first ``steps`` of Whisper's spectrogram (N, bands, time), and then zeros."""
        size, device = len(self.fourier), windows.device
        centres = torch.arange(windows.shape[1] // self.hop, device=device) * self.hop
        # The start is mirrored, and the end is followed by silence, as in a padded clip.
        places = (centres.unsqueeze(1) + torch.arange(size, device=device) - size // 2).abs()
        power = (F.pad(windows, (0, size))[:, places] @ self.fourier).square()
        levels = (power @ self.mel_filters).clamp(min=1e-10).log10().transpose(1, 2)
        is_own = _mask(steps, levels.shape[2]).unsqueeze(1)
        floor = levels.where(is_own, -10).amax((1, 2), keepdim=True) - 8
        return ((levels.maximum(floor) + 4) / 4).where(is_own, 0)


class Wav2Vec2Encoder(SoundEncoder):
    """Every normalisation over time leaves a clip's padding out."""

    extractor_keys = ("sampling_rate", "do_normalize")

    def __init__(self, network: Any, extractor: Mapping[str, int]) -> None:
        super().__init__()
        own, config = network.encoder, network.config
        self.convolutions = network.feature_extractor.conv_layers
        self.projection, self.positions = network.feature_projection, own.pos_conv_embed
        # Its weight norm would compute the same five million weights again at every call.
        parametrize.remove_parametrizations(self.positions.conv, "weight")
        norms: tuple[torch.nn.Module, ...] = own.layer_norm, torch.nn.Identity()
        self.first_norm, self.final_norm = norms[::-1] if config.do_stable_layer_norm else norms
        self.layers, self._normalizes = own.layers, extractor["do_normalize"]
        self.least = self.stride = 1
        for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
            self.least, self.stride = self.least + (kernel - 1) * self.stride, self.stride * stride
        self.least += self.stride  # a second frame, since an export cannot take only one
        self.window = 30 * extractor["sampling_rate"] // self.stride * self.stride

    def embed(self, windows: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = windows.unsqueeze(1)
        x = _standardized(x, lengths, 1e-7) if self._normalizes else x
        for layer in self.convolutions:
            lengths = (lengths - layer.conv.kernel_size[0]) // layer.conv.stride[0] + 1
            norm = dict(layer.named_children()).get("layer_norm")
            if isinstance(norm, torch.nn.GroupNorm):
                x = _standardized(layer.conv(x), lengths, norm.eps)  # each channel is a group
                x = layer.activation(x * norm.weight.unsqueeze(1) + norm.bias.unsqueeze(1))
            else:
                x = layer(x)
        hidden = self.projection(x.transpose(1, 2))[0] * _mask(lengths, x.shape[2]).unsqueeze(2)
        return self.first_norm(hidden + self.positions(hidden)), lengths


#: By the ``model_type`` of transformers.
SOUND_ENCODERS: dict[str, type[WhisperEncoder | Wav2Vec2Encoder]] = {
    "whisper": WhisperEncoder,
    "wav2vec2": Wav2Vec2Encoder,
}


def _mask(lengths: Tensor, width: int) -> Tensor:
    return torch.arange(width, device=lengths.device) < lengths.unsqueeze(1)


def _standardized(x: Tensor, lengths: Tensor, eps: float) -> Tensor:
    """Give each channel of (N, channels, time) mean 0 and variance 1 over the row's own length."""
    is_own, count = _mask(lengths, x.shape[2]).unsqueeze(1), lengths.view(-1, 1, 1)
    centred = (x - (x * is_own).sum(2, keepdim=True) / count) * is_own
    return centred * torch.rsqrt(centred.square().sum(2, keepdim=True) / count + eps)

"""A pretrained ResNet-18, split into a frozen part whose outputs are computed once and a part to train."""

import copy
import hashlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import ResNet18_Weights, resnet18

from omegabuffer.files import open_atomic

_IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
_IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
_CACHE_VERSION = 1
_BATCH_SIZE = 32


class Backbone:
    """ResNet-18 with ImageNet weights.

    Args:
        weights: A state dict of `torchvision.models.resnet18`, as .safetensors or .pth. By default
            torchvision downloads its own.
        resolution: Images are resized to this many pixels a side.
        cache: A directory that stores the features between runs.
    """

    def __init__(
        self, weights: Path | None = None, *, resolution: int = 96, cache: Path | None = None
    ) -> None:
        network = resnet18(weights=None if weights else ResNet18_Weights.DEFAULT)
        if weights:
            try:
                network.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
            except Exception as error:
                raise ValueError(f"{weights} does not hold the weights of a ResNet-18: {error}") from error
        layers = list(network.eval().requires_grad_(False).children())
        self._trunk = nn.Sequential(*layers[:7])
        self._last_block = nn.Sequential(*layers[7:9], nn.Flatten())
        self.resolution = resolution
        self.cache = cache

    def compute_features(self, images: Tensor) -> Tensor:
        """The 512 pooled features of uint8 images of shape (N, 3, H, W)."""
        network = nn.Sequential(self._trunk, self._last_block)
        if self.cache is None:
            return self._run_network(network, images)
        digest = hashlib.sha256(f"{self.resolution} {tuple(images.shape)}".encode())
        for tensor in (images, *network.state_dict().values()):
            digest.update(tensor.contiguous().numpy().data)
        file = self.cache / f"resnet18-v{_CACHE_VERSION}-{digest.hexdigest()[:20]}.safetensors"
        if not file.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            with open_atomic(file) as stream:
                stream.write(save({"features": self._run_network(network, images)}))
        return load_file(file)["features"]

    def compute_feature_maps(self, images: Tensor) -> Tensor:
        """Returns the inputs of the last residual block."""
        return self._run_network(self._trunk, images)

    def copy_last_block(self) -> nn.Module:
        """A trainable copy of the last residual block, with pooling."""
        return copy.deepcopy(self._last_block).requires_grad_(True)

    @torch.no_grad()
    def _run_network(self, network: nn.Module, images: Tensor) -> Tensor:
        # bfloat16 is several times faster where the processor has it, and far slower where it has not.
        use_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
        outputs = []
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
            network = copy.deepcopy(network).to(memory_format=torch.channels_last)
            for batch in images.split(_BATCH_SIZE):
                pixels = (batch / 255 - _IMAGENET_MEAN) / _IMAGENET_STD
                pixels = pixels.contiguous(memory_format=torch.channels_last)
                outputs.append(
                    network(functional.interpolate(pixels, self.resolution, mode="bilinear")).float()
                )
        return torch.cat(outputs).contiguous()

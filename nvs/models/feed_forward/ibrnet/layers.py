"""These are IBRNet's learned layers. S counts the samples along a ray, and C channels."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class FeatureEncoder(nn.Module):
    """This is a small CNN. It has no normalization, so a crop of a photo gives the same features as the whole."""

    def __init__(self, width: int, features: int) -> None:
        super().__init__()
        self.to_half, self.to_quarter = nn.Conv2d(3, width // 2, 4, 2, 1), nn.Conv2d(width // 2, width, 4, 2, 1)
        self.context = nn.Conv2d(width, width, 3, padding=1)
        self.coarse, self.middle = nn.Conv2d(width, features, 3, padding=1), nn.Conv2d(width // 2, features // 2, 1)
        for conv in (self.to_half, self.to_quarter, self.context):
            nn.init.kaiming_normal_(conv.weight)  # With torch's default, the features would start out faint.

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return features [C, H / 4, W / 4] and [C / 2, H / 2, W / 2] of an `image` [3, H, W]. 4 divides its sides."""
        half = self.to_half(image[None].contiguous(memory_format=torch.channels_last)).relu_()
        quarter = self.context(self.to_quarter(half).relu_()).relu_()
        # Only the log of their variance counts, so unbounded features would grow until rounding swamped it.
        return 0.5 * self.coarse(quarter)[0].float().tanh(), 0.5 * self.middle(half)[0].float().tanh()


class RayTransformer(nn.Module):
    """Self-attention joins the samples of a ray, and convolutions join neighbouring rays and samples."""

    def __init__(self, inputs: int, outputs: int, width: int, heads: int, dilations: tuple[int, ...]) -> None:
        super().__init__()
        self.reach = sum(dilations)  # A ray depends on so many others each way.
        self.embed, self.embed_ray = nn.Linear(inputs, 2 * width), nn.Linear(2 * width, 2 * width)
        self.narrow = nn.Linear(2 * width, width)
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=each, dilation=each) for each in dilations)
        self.along = nn.Conv2d(width, width, (3, 1), padding=(1, 0))
        self.attention = _SelfAttention(width, heads)
        self.hidden, self.head = nn.Linear(width, 2 * width), nn.Linear(2 * width, outputs)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, inputs: Tensor, height: int) -> Tensor:
        """Map `inputs` [C, S, R] to [outputs, S, R], for R rays in a grid of so many rows."""
        samples, rays = inputs.shape[1:]
        states = self.embed(inputs.flatten(1).T).view(samples, rays, -1)
        states = self.narrow((states + self.embed_ray(states.mean(0))).relu_())
        for index, conv in enumerate(self.convs):
            states = states + _convolved(conv, states.view(samples, height, rays // height, -1)).view(states.shape)
            if index == 0:
                states = states + _convolved(self.along, states[None])[0]
                states = states + self.attention(states)
        hidden = self.hidden(states.flatten(0, 1)).relu_()
        return torch.addmm(self.head.bias[:, None], self.head.weight, hidden.T).float().view(-1, samples, rays)


class _SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.queries, self.keys, self.values, self.out = (nn.Linear(width, width) for _ in range(4))
        self._heads = heads

    def forward(self, states: Tensor) -> Tensor:
        """Take and return [S, R, width]. On rows this short, a CPU attends several times as fast in float32."""
        layers = self.queries, self.keys, self.values
        parts = [layer(states).float().unflatten(2, (self._heads, -1)).permute(1, 2, 0, 3) for layer in layers]
        with torch.autocast(states.device.type, enabled=False):
            mixed = functional.scaled_dot_product_attention(*parts)
        return self.out(mixed.permute(2, 0, 1, 3).flatten(2).contiguous())


def _convolved(conv: nn.Module, values: Tensor) -> Tensor:
    """Apply a convolution and a ReLU to `values` [B, H, W, C]."""
    return conv(values.permute(0, 3, 1, 2)).relu_().permute(0, 2, 3, 1).contiguous()

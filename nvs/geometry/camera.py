"""The pinhole camera, whose conventions hold throughout nvs.

A pose is a float64 [4, 4] camera-to-world matrix with OpenGL axes (x right, y up, z back). Pixel coordinates run right
and down from the image's corner, so pixel centres lie at +0.5. Depth is measured along the optical axis.
"""

from dataclasses import dataclass, replace

import numpy as np

Window = tuple[int, int, int, int]  # left, top, right, bottom, in pixels; the last two excluded


@dataclass(frozen=True, eq=False)
class Camera:
    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    pose: np.ndarray  # [4, 4]

    @property
    def position(self) -> np.ndarray:
        return self.pose[:3, 3]

    @property
    def forward(self) -> np.ndarray:
        return -self.pose[:3, 2]

    def resized(self, width: int, height: int) -> "Camera":
        """Return the camera of the same image, stretched to another size."""
        across, down = width / self.width, height / self.height
        return Camera(width, height, self.fx * across, self.fy * down, self.cx * across, self.cy * down, self.pose)

    def scaled(self, factor: float) -> "Camera":
        return self.resized(max(1, round(self.width * factor)), max(1, round(self.height * factor)))

    def fitted(self, long_side: float) -> "Camera":
        """Return the camera of the image shrunk to at most `long_side` pixels each way. It is never enlarged."""
        return self.scaled(min(1, long_side / max(self.width, self.height)))

    def cut(self, window: Window) -> "Camera":
        """Return the camera of a crop of the image."""
        left, top, right, bottom = window
        return replace(self, width=right - left, height=bottom - top, cx=self.cx - left, cy=self.cy - top)

    def at(self, pose: np.ndarray) -> "Camera":
        return replace(self, pose=pose)

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Project world points [..., 3] to pixels [..., 2] and depths [...]. Pixels are invalid where depth <= 0."""
        local = (points - self.position) @ self.pose[:3, :3]
        depth = -local[..., 2]
        with np.errstate(divide="ignore", invalid="ignore"):
            pixels = local[..., :2] / depth[..., None] * (self.fx, -self.fy) + (self.cx, self.cy)
        return pixels, depth

    def projection(self) -> np.ndarray:
        """Return the projection matrix [3, 4], which maps a world point to (x depth, y depth, depth)."""
        intrinsics = np.array([[self.fx, 0, -self.cx], [0, -self.fy, -self.cy], [0, 0, -1]])
        return intrinsics @ np.linalg.inv(self.pose)[:3]

    def transfer(self, other: "Camera") -> np.ndarray:
        """Return the [3, 4] map from a pixel (x, y, 1, 1 / depth) to the other's (x, y, 1) times the depth ratio."""
        projection = other.projection()
        return np.column_stack(
            [projection[:, :3] @ np.linalg.inv(self.projection()[:, :3]), projection @ [*self.position, 1]]
        )

    def sees(self, points: np.ndarray) -> np.ndarray:
        """Tell whether each world point [..., 3] is in front of the camera and inside its image."""
        pixels, depth = self.project(points)
        return (depth > 0) & np.all((pixels >= 0) & (pixels < (self.width, self.height)), axis=-1)

    def directions(self, pixels: np.ndarray) -> np.ndarray:
        """Return world directions [..., 3] through pixels [..., 2]. A point is position + depth * direction."""
        plane = (pixels - (self.cx, self.cy)) / (self.fx, -self.fy)
        return plane @ self.pose[:3, :2].T + self.forward

    def pixel_centres(self) -> np.ndarray:
        """Return the (x, y) of every pixel, [height, width, 2]."""
        return np.stack(np.meshgrid(np.arange(self.width) + 0.5, np.arange(self.height) + 0.5), axis=-1)

"""The exact model and the two cameras that the viewer's tests show."""

import nvs
from nvs.synthetic.still_life import still_life
from nvs.viewer.scene import ViewerScene
from tests.support.exact_model import ExactModel

MODEL = ExactModel(still_life(backdrop=False))
CAMERAS = [nvs.look_at(position, (0, 0, 0.3), fov=40, size=(96, 72)) for position in [(3, 1, 2), (-1, 3, 1)]]
BARE = ViewerScene("scene", CAMERAS, 3.5)

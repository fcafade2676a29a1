"""Two tiny projects, on at least one of which every method can train."""

import json

import nvs
from tests.support.balls import write_balls
from tests.support.flight import Flight


def method_projects(folder):
    """Returns the roots of an object, and of an open scene whose cameras face one way."""
    flight = Flight(6, width=32)
    flight.write_photos(folder / "flight/images")
    sources = write_balls(folder / "balls", (32,), (8, 2)), flight.write_truth(folder / "flight")
    roots = [nvs.process(source, project=folder / f"{source.name}-project").project for source in sources]
    for path in (root / "transforms.json" for root in roots):  # times, for d-nerf
        content = json.loads(path.read_text())
        frames = [frame | {"time": number} for number, frame in enumerate(content["frames"])]
        path.write_text(json.dumps(content | {"frames": frames}))
    return roots

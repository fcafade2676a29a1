"""What kind of lens took each photo."""

from dataclasses import replace

from nvs import progress
from nvs.capture.panoramas import has_sphere_shape, wraps_round
from nvs.capture.shots import Capture, Optics
from nvs.errors import NvsError
from nvs.formats.pictures import UnreadablePicture, read_picture

_LOOKED_AT = 5  # pictures of one size


def choose_optics(capture: Capture, given: Optics | None) -> None:
    """Unless told, a photo is a panorama if it says so or if those of its size wrap round, and else a perspective."""
    shaped = {shot.size for shot in capture.shots if has_sphere_shape(*shot.size)}
    if given == "equirectangular" and not shaped:
        raise NvsError("No picture is twice as wide as it is high, as a whole panorama is. Leave out --lens.")
    round_sizes = {size for size in shaped if given is None and _wrap_round(capture, size)}
    kept = []
    for shot in capture.shots:
        optics = given or ("equirectangular" if shot.info.is_panorama or shot.size in round_sizes else "perspective")
        if optics == "equirectangular" and shot.size not in shaped:
            capture.left_out[shot.name] = "it is not a panorama of the whole sphere; export it uncropped, at 2:1"
        else:
            kept.append(replace(shot, optics=optics))
    capture.shots = kept
    if given is None and (count := sum(shot.optics == "equirectangular" for shot in kept)):
        progress.note(f"Taking {count} of the pictures for 360° panoramas. If they are not, use --lens perspective.")


def _wrap_round(capture: Capture, size: tuple[int, int]) -> bool:
    shots, votes = [shot for shot in capture.shots if shot.size == size], []
    for shot in shots[:: -(-len(shots) // _LOOKED_AT)]:
        try:
            votes.append(wraps_round(shot.info.stand_upright(read_picture(shot.path, 256).pixels)))
        except UnreadablePicture:
            continue  # it is left out when the photos are read
    return 2 * sum(votes) > len(votes)

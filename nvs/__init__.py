"""Photos to camera poses, a radiance field, novel views and a mesh."""

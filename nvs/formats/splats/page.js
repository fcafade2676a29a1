// Draws the splats in this page as nvs does. Z is up. A pose is [right, up, back, position].

const element = (id) => document.getElementById(id);
const scene = JSON.parse(element("scene").textContent);
const canvas = document.querySelector("canvas");

const PER_ROW = 256; // splats in a row of each texture
const SHAPE_TEXELS = 4; // position and opacity; then each scaled axis, with one channel of the constant colour
const HARMONIC_TEXELS = 15;

const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
const cross = (a, b) => [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]];
const moved = (point, direction, length) => point.map((value, i) => value + direction[i] * length);
const turned = (vector, axis, angle) =>
  moved(moved(vector, cross(axis, vector), Math.sin(angle)), cross(axis, cross(axis, vector)), 1 - Math.cos(angle));

const VERTEX_SHADER = `#version 300 es
uniform highp sampler2D shapes, harmonics;
uniform mat3 axes;
uniform vec3 eye;
uniform vec2 size;
uniform float focal, variance;
in uint index;
out vec2 offset; // from the centre, in standard deviations
flat out vec4 colour;

ivec2 texel(int count, int part) {
  return ivec2(int(index) % ${PER_ROW} * count + part, int(index) / ${PER_ROW});
}
vec4 shape(int part) { return texelFetch(shapes, texel(${SHAPE_TEXELS}, part), 0); }
vec3 term(int k) { return texelFetch(harmonics, texel(${HARMONIC_TEXELS}, k - 1), 0).rgb * (255. / 128.) - 1.; }

vec3 sheen(vec3 direction) {
  float x = direction.x, y = direction.y, z = direction.z, xx = x * x, yy = y * y, zz = z * z;
  return .4886025 * (z * term(2) - y * term(1) - x * term(3))
    + 1.0925484 * (x * y * term(4) - y * z * term(5) - x * z * term(7) + .5 * (xx - yy) * term(8))
    + .3153916 * (3. * zz - 1.) * term(6)
    + .5900436 * (y * (yy - 3. * xx) * term(9) + x * (3. * yy - xx) * term(15))
    + 2.8906114 * z * (x * y * term(10) + .5 * (xx - yy) * term(14))
    + .4570458 * (1. - 5. * zz) * (y * term(11) + x * term(13))
    + .3731763 * z * (5. * zz - 3.) * term(12);
}

void main() {
  vec4 centre = shape(0), a = shape(1), b = shape(2), c = shape(3);
  vec3 local = (centre.xyz - eye) * axes;
  vec2 plane = local.xy / -local.z, slope = clamp(plane, -.65 * size / focal, .65 * size / focal);
  mat3 extent = mat3(a.xyz, b.xyz, c.xyz) * (focal / -local.z);
  vec3 across = (axes[0] + slope.x * axes[2]) * extent, up = (axes[1] + slope.y * axes[2]) * extent;
  vec3 area = cross(across, up);
  float yy = dot(up, up) + variance, sharp = dot(area, area), blurred = sharp + variance * (dot(across, across) + yy);
  float opacity = centre.w * sqrt(sharp / blurred); // blurring must not add to what a splat covers

  offset = (vec2(gl_VertexID & 1, gl_VertexID >> 1) * 2. - 1.) * sqrt(2. * log(max(255. * opacity, 1.)));
  vec2 pixels = vec2(sqrt(blurred) * offset.x + dot(across, up) * offset.y, yy * offset.y) / sqrt(yy);
  gl_Position = vec4((plane * focal + pixels) * 2. / size, 0., 1.);
  colour = vec4(max(vec3(a.w, b.w, c.w) + sheen(normalize(centre.xyz - eye)), 0.), opacity);
}`;

const FRAGMENT_SHADER = `#version 300 es
precision highp float;
in vec2 offset;
flat in vec4 colour;
out vec4 result;

void main() {
  float alpha = colour.a * exp(-.5 * dot(offset, offset));
  if (alpha < 1. / 255.) discard;
  result = vec4(colour.rgb * alpha, alpha);
}`;

/** The textures' contents, from version 3 of .spz with all harmonics. */
async function unpackSplats() {
  const text = atob(element("splats").textContent);
  const packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  const buffer = await new Response(stream).arrayBuffer();
  const bytes = new Uint8Array(buffer), numbers = new DataView(buffer);
  const count = numbers.getUint32(8, true), unit = 2 ** -bytes[13], rows = Math.ceil(count / PER_ROW);
  const [positions, opacities, colours, scales, rotations, higher] = [0, 9, 10, 13, 16, 20].map((n) => 16 + n * count);

  const shapes = new Float32Array(rows * PER_ROW * SHAPE_TEXELS * 4);
  for (let i = 0; i < count; i++) {
    const axes = unpackAxes(numbers.getUint32(rotations + 4 * i, true));
    shapes[16 * i + 3] = bytes[opacities + i] / 255;
    for (let k = 0; k < 3; k++) {
      shapes[16 * i + k] = (numbers.getInt32(positions + 9 * i + 3 * k - 1, true) >> 8) * unit;
      const scale = Math.exp(bytes[scales + 3 * i + k] / 16 - 10), at = 16 * i + 4 * k + 4;
      for (let j = 0; j < 3; j++) shapes[at + j] = axes[3 * k + j] * scale;
      shapes[at + 3] = 0.5 + (0.2820948 * (bytes[colours + 3 * i + k] / 255 - 0.5)) / 0.15;
    }
  }
  const harmonics = new Uint8Array(rows * PER_ROW * HARMONIC_TEXELS * 3);
  harmonics.set(bytes.subarray(higher));
  return { count, rows, shapes, harmonics };
}

/** A rotation's three columns, from the three smallest components of its quaternion. */
function unpackAxes(packed) {
  const parts = [20, 10, 0].map((at) => (((packed >>> at) & 511) / 511) * ((packed >>> at) & 512 ? -1 : 1) * Math.SQRT1_2);
  parts.splice(packed >>> 30, 0, Math.sqrt(Math.max(0, 1 - dot(parts, parts))));
  const [x, y, z, w] = parts;
  return [
    1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y),
    2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x),
    2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y),
  ];
}

/** A function from a pose to the splats in front of it, farthest first. */
function makeSorter({ count, shapes }) {
  const depths = new Float32Array(count), keys = new Uint32Array(depths.buffer); // positive floats sort as their bits
  const order = new Uint32Array(count), spare = new Uint32Array(count), ends = new Uint32Array(65536);
  return ([, , back, eye]) => {
    const [x, y, z] = back, level = dot(back, eye);
    let seen = 0;
    for (let i = 0; i < count; i++) {
      depths[i] = level - x * shapes[16 * i] - y * shapes[16 * i + 1] - z * shapes[16 * i + 2];
      if (depths[i] > scene.near) order[seen++] = i;
    }
    for (const [shift, from, to] of [[0, order, spare], [16, spare, order]]) {
      ends.fill(0);
      for (let i = 0; i < seen; i++) ends[(~keys[from[i]] >>> shift) & 65535]++;
      for (let i = 1; i < 65536; i++) ends[i] += ends[i - 1];
      for (let i = seen - 1; i >= 0; i--) to[--ends[(~keys[from[i]] >>> shift) & 65535]] = from[i];
    }
    return order.subarray(0, seen);
  };
}

/** The focal length, in pixels of a picture of that size. The shorter side keeps the photos' angle of view. */
const focalFor = (width, height) =>
  (scene.lens.focal * Math.min(width, height)) / Math.min(scene.lens.width, scene.lens.height);

/** A function that draws the splats from a pose. */
function makePainter(splats) {
  const gl = canvas.getContext("webgl2", { antialias: false, alpha: false, depth: false });
  if (!gl) throw new Error("this browser has no WebGL 2");
  if (Math.max(splats.rows, PER_ROW * HARMONIC_TEXELS) > gl.getParameter(gl.MAX_TEXTURE_SIZE)) {
    throw new Error("it has too many splats for this device");
  }
  const program = gl.createProgram();
  for (const [kind, source] of [[gl.VERTEX_SHADER, VERTEX_SHADER], [gl.FRAGMENT_SHADER, FRAGMENT_SHADER]]) {
    const shader = gl.createShader(kind);
    gl.shaderSource(shader, source);
    gl.compileShader(shader);
    gl.attachShader(program, shader);
  }
  gl.linkProgram(program);
  if (!gl.getProgramParameter(program, gl.LINK_STATUS)) throw new Error(gl.getProgramInfoLog(program));
  gl.useProgram(program);
  const uniform = (name) => gl.getUniformLocation(program, name);

  [
    ["shapes", SHAPE_TEXELS, gl.RGBA32F, gl.RGBA, gl.FLOAT],
    ["harmonics", HARMONIC_TEXELS, gl.RGB8, gl.RGB, gl.UNSIGNED_BYTE],
  ].forEach(([name, texels, stored, channels, type], unit) => {
    gl.activeTexture(gl.TEXTURE0 + unit);
    gl.bindTexture(gl.TEXTURE_2D, gl.createTexture());
    gl.texImage2D(gl.TEXTURE_2D, 0, stored, PER_ROW * texels, splats.rows, 0, channels, type, splats[name]);
    for (const filter of [gl.TEXTURE_MIN_FILTER, gl.TEXTURE_MAG_FILTER]) gl.texParameteri(gl.TEXTURE_2D, filter, gl.NEAREST);
    gl.uniform1i(uniform(name), unit);
  });
  const index = gl.getAttribLocation(program, "index");
  gl.bindBuffer(gl.ARRAY_BUFFER, gl.createBuffer());
  gl.enableVertexAttribArray(index);
  gl.vertexAttribIPointer(index, 1, gl.UNSIGNED_INT, 0, 0);
  gl.vertexAttribDivisor(index, 1);
  gl.enable(gl.BLEND);
  gl.blendFunc(gl.ONE, gl.ONE_MINUS_SRC_ALPHA);
  gl.clearColor(...scene.background, 1);
  gl.uniform1f(uniform("variance"), scene.variance);

  const sorted = makeSorter(splats);
  return (pose) => {
    const density = Math.min(devicePixelRatio, 2);
    const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((side) => Math.round(side * density));
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    gl.viewport(0, 0, width, height);
    gl.uniformMatrix3fv(uniform("axes"), false, pose.slice(0, 3).flat());
    gl.uniform3fv(uniform("eye"), pose[3]);
    gl.uniform2f(uniform("size"), width, height);
    gl.uniform1f(uniform("focal"), focalFor(width, height));
    const order = sorted(pose);
    gl.bufferData(gl.ARRAY_BUFFER, order, gl.DYNAMIC_DRAW);
    gl.clear(gl.COLOR_BUFFER_BIT);
    gl.drawArraysInstanced(gl.TRIANGLE_STRIP, 0, 4, order.length);
  };
}

/** A camera that turns about a point ahead of it. */
class Orbiter {
  visit(photo) {
    this.photo = (photo + scene.poses.length) % scene.poses.length;
    const pose = scene.poses[this.photo];
    this.axes = pose.slice(0, 3);
    this.distance = scene.distance;
    this.pivot = moved(pose[3], pose[2], -this.distance);
  }

  get pose() {
    return [...this.axes, moved(this.pivot, this.axes[2], this.distance)];
  }

  turn(across, down) {
    const rate = 4 / Math.max(canvas.clientWidth, canvas.clientHeight);
    const tilted = this.axes.map((axis) => turned(axis, this.axes[0], -down * rate));
    if (tilted[1][2] > Math.min(0, this.axes[1][2])) this.axes = tilted; // never over the top
    this.axes = this.axes.map((axis) => turned(axis, [0, 0, 1], -across * rate));
  }

  slide(across, down) {
    const rate = this.distance / focalFor(canvas.clientWidth, canvas.clientHeight);
    this.pivot = moved(moved(this.pivot, this.axes[0], -across * rate), this.axes[1], down * rate);
  }

  zoom(factor) {
    const wanted = Math.min(this.distance * factor, 100 * scene.distance);
    this.distance = Math.max(wanted, 0.2 * scene.distance);
    this.pivot = moved(this.pivot, this.axes[2], wanted - this.distance); // close in, the pivot goes on ahead
  }
}

function listen(camera, redraw) {
  const on = (target, name, act) => target.addEventListener(name, (event) => (act(event), redraw()), { passive: false });
  const pointers = new Map();
  const gap = (a, b) => Math.max(1, Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY));
  on(canvas, "pointerdown", (event) => {
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
  });
  for (const name of ["pointerup", "pointercancel"]) on(canvas, name, (event) => pointers.delete(event.pointerId));
  canvas.addEventListener("pointermove", (event) => {
    const before = pointers.get(event.pointerId);
    if (!before) return;
    pointers.set(event.pointerId, event);
    const across = event.clientX - before.clientX, down = event.clientY - before.clientY;
    const other = [...pointers.values()].find((each) => each !== event);
    if (other) {
      camera.slide(across / 2, down / 2);
      camera.zoom(gap(before, other) / gap(event, other));
    } else if (event.buttons > 1 || event.shiftKey) camera.slide(across, down);
    else camera.turn(across, down);
    redraw();
  });
  on(canvas, "wheel", (event) => {
    event.preventDefault();
    camera.zoom(Math.exp(event.deltaY * (event.deltaMode ? 0.03 : 0.001)));
  });
  on(canvas, "contextmenu", (event) => event.preventDefault());
  const keys = {
    ArrowLeft: () => camera.turn(30, 0),
    ArrowRight: () => camera.turn(-30, 0),
    ArrowUp: () => camera.turn(0, 30),
    ArrowDown: () => camera.turn(0, -30),
    "+": () => camera.zoom(0.9),
    "-": () => camera.zoom(1 / 0.9),
  };
  on(window, "keydown", (event) => keys[event.key]?.());
  on(element("previous"), "click", () => camera.visit(camera.photo - 1));
  on(element("next"), "click", () => camera.visit(camera.photo + 1));
  on(element("home"), "click", () => camera.visit(0));
  window.addEventListener("resize", redraw);
}

try {
  const splats = await unpackSplats(), camera = new Orbiter();
  let paint = makePainter(splats), request = 0;
  const redraw = () => {
    cancelAnimationFrame(request);
    request = requestAnimationFrame(() => paint(camera.pose));
  };
  // Phones take the context away from a page in the background.
  canvas.addEventListener("webglcontextlost", (event) => event.preventDefault());
  canvas.addEventListener("webglcontextrestored", () => ((paint = makePainter(splats)), redraw()));
  camera.visit(0);
  listen(camera, redraw);
  paint(camera.pose);
  element("status").textContent = "Drag to turn, scroll or pinch to zoom, right-drag or two fingers to slide.";
  document.body.dataset.state = "ready";
} catch (error) {
  element("status").textContent = `The scene cannot be shown: ${error.message}.`;
  document.body.dataset.state = "failed";
}

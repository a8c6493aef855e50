"use strict";
// In a map's cells, NaN means "not logged" and Infinity "not finite". Names go only to textContent and fillText.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const INK = "#1c2430", DIM = "#647082", RED = "#c2281d", NOT_FINITE = "#e000e0";
const CALM = [[243, 247, 251], [126, 165, 205]], HOT = [[253, 174, 70], [220, 50, 32], [110, 0, 20]];
const SIZE = [[246, 249, 232], [140, 205, 186], [44, 140, 190], [16, 36, 100]];
const GAP = 52, TOP = 40, AXIS = 22, MIN_CELL = 3;
let chosen = data.start ? data.start.layer : 0;
let view = null, expertView = null;

const show = (v) => (v === Infinity ? "NaN or inf" : v === 0 ? "0"
  : Math.abs(v) < 1e-3 || Math.abs(v) >= 1e6 ? Number(v.toPrecision(2)).toExponential() : String(Number(v.toPrecision(3))));
const clamp = (v, low, high) => Math.max(low, Math.min(high, v));
const isAlarming = (map, v) => v === Infinity || v > (map.limit ?? Infinity);

async function unpack(map) {
  const packed = Uint8Array.from(atob(map.cells), (c) => c.charCodeAt(0));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer()), n = bytes.length / 3;
  const bits = new Uint32Array(n).map((_, i) => (bytes[i] << 24) | (bytes[n + i] << 16) | (bytes[2 * n + i] << 8));
  const cells = new Float32Array(bits.buffer), width = data.spans.length;
  const rows = map.layers.map((_, i) => cells.subarray(i * width, (i + 1) * width));
  // Statistics have their own schedules, so each map keeps only the steps at which it has a value.
  const used = data.spans.map((_, c) => c).filter((c) => rows.some((row) => !Number.isNaN(row[c])));
  map.spans = used.map((c) => data.spans[c]);
  map.rows = new Map(map.layers.map((layer, i) => [layer, Float32Array.from(used, (c) => rows[i][c])]));
}

// Cells too narrow to see are merged, and the most extreme value wins.
function merged(map, row, start, count) {
  const sign = map.stat.includes("scale_inv_min") ? -1 : 1;
  let best = NaN;
  for (const v of row.subarray(start, start + count)) {
    if (Number.isNaN(best) || sign * Math.abs(v) > sign * Math.abs(best)) best = v;
  }
  return best;
}

// Maps values to 0..1: logarithmic if they are not negative and span more than a factor of 20.
function scaleOf(rows) {
  let low = Infinity, high = -Infinity, least = Infinity;
  for (const row of rows) for (const v of row) {
    if (!Number.isFinite(v)) continue;
    low = Math.min(low, v); high = Math.max(high, v);
    if (v > 0) least = Math.min(least, v);
  }
  if (low > high) low = high = 0;
  if (low >= 0 && high > 20 * least) {
    const floor = low > 0 ? least : least / 3, span = Math.log(high / floor);
    return { low, high, middle: Math.sqrt(floor * high), at: (v) => (v > 0 ? Math.log(v / floor) / span : 0) };
  }
  if (low === high) [low, high] = [Math.min(0, 2 * low), Math.max(0, 2 * high) || (low ? 0 : 1)];
  return { low, high, middle: (low + high) / 2, at: (v) => (v - low) / (high - low) };
}

function blend(stops, t) {
  const x = clamp(t, 0, 1) * (stops.length - 1), i = Math.min(Math.floor(x), stops.length - 2);
  return `rgb(${stops[i].map((c, k) => Math.round(c + (stops[i + 1][k] - c) * (x - i)))})`;
}

// A statistic with a limit has the same colours in every report: blue up to the limit, red beyond it.
function paletteOf(map, rows) {
  const limit = map.limit;
  if (limit === null) {
    const scale = scaleOf(rows);
    return { at: scale.at, paint: (t) => blend(SIZE, t), labels: [scale.low, scale.middle, scale.high].map(show) };
  }
  return {
    at: (v) => (v <= limit ? 0.499 * Math.sqrt(Math.max(v, 0) / limit) : 0.5 + 0.5 * Math.log(v / limit) / Math.log(100 / limit)),
    paint: (t) => (t < 0.5 ? blend(CALM, 2 * t) : blend(HOT, 2 * t - 1)),
    labels: ["0", `limit ${limit}`, "100"],
  };
}

function begin(canvas, height) {
  const ratio = window.devicePixelRatio;
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * ratio;
  canvas.height = height * ratio;
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  pen.textBaseline = "middle";
  return pen;
}

function write(pen, text, x, y, { align = "left", colour = DIM, bold = false, room = Infinity } = {}) {
  Object.assign(pen, { textAlign: align, fillStyle: colour, font: `${bold ? "600 " : ""}11px system-ui, sans-serif` });
  text = text.slice(0, 400);
  while (text.length > 4 && pen.measureText(text).width > room) {
    const half = text.length >> 1;
    text = `${text.slice(0, half - 1)}\u2026${text.slice(half + 1)}`;
  }
  pen.fillText(text, x, y);
}

function stepAxis(pen, map, x, y) {
  const n = map.spans.length, ticks = Math.min(n, Math.max(2, Math.floor(view.width / 80)));
  for (let i = 0; i < ticks; i++) {
    const c = Math.round(i * (n - 1) / Math.max(ticks - 1, 1)), last = i > 0 && i === ticks - 1;
    const at = x + (c + 0.5) * view.width / n;
    write(pen, i ? String(map.spans[c][last ? 1 : 0]) : `step ${map.spans[c][0]}`, at, y + 11, { align: last ? "right" : i ? "center" : "left" });
    pen.fillRect(Math.floor(at), y, 1, 4);
  }
}

function drawMap(pen, map, x) {
  const { layers, width, rowHeight } = view, n = map.spans.length;
  const palette = paletteOf(map, layers.map((layer) => map.rows.get(layer) || []));
  write(pen, map.tensor, x, 10, { colour: INK, bold: true, room: width * 0.4 });
  const bar = Math.min(170, Math.floor(width * 0.55)), barX = x + width - bar;
  for (let i = 0; i < bar; i++) { pen.fillStyle = palette.paint(i / bar); pen.fillRect(barX + i, 6, 1, 9); }
  ["left", "center", "right"].forEach((align, i) => {
    if (i !== 1 || bar > 120) write(pen, palette.labels[i], barX + i * bar / 2, 25, { align });
  });
  const edge = (c) => x + Math.round(Math.min(c, n) * width / n);
  map.merge = Math.ceil(MIN_CELL * n / width);
  const alarms = [];
  layers.forEach((layer, r) => {
    const row = map.rows.get(layer);
    for (let c = 0; row && c < n; c += map.merge) {
      const v = merged(map, row, c, map.merge);
      if (Number.isNaN(v)) continue;
      const colour = v === Infinity ? NOT_FINITE : palette.paint(palette.at(v));
      const box = [edge(c), TOP + r * rowHeight, Math.max(1, edge(c + map.merge) - edge(c))];
      pen.fillStyle = colour;
      pen.fillRect(...box, rowHeight - (rowHeight > 8 ? 1 : 0));
      if (rowHeight < 5 && isAlarming(map, v)) alarms.push({ v, colour, box });
    }
  });
  // In thin rows one bad cell would be a speck, so bad cells are drawn again, taller.
  for (const { colour, box: [left, top, across] } of alarms.sort((a, b) => a.v - b.v || 0)) {
    pen.fillStyle = colour;
    pen.fillRect(left, top - 2, across, rowHeight + 4);
  }
  pen.strokeStyle = "#d5dbe3";
  pen.strokeRect(x - 0.5, TOP - 0.5, width + 1, layers.length * rowHeight + 1);
  stepAxis(pen, map, x, TOP + layers.length * rowHeight + 1);
}

// Where not every name fits, the chosen layer and those furthest over the limit get theirs first.
function drawLabels(pen) {
  const { layers, maps, rowHeight, left } = view, taken = [];
  const excess = (layer) => Math.max(...maps.map((map) =>
    (map.rows.get(layer) || []).reduce((most, v) => (isAlarming(map, v) ? Math.max(most, Math.min(v, 1e9)) : most), 0)));
  const rows = layers.map((layer, r) => ({ layer, y: TOP + (r + 0.5) * rowHeight, over: excess(layer) }));
  rows.sort((a, b) => (b.layer === chosen) - (a.layer === chosen) || b.over - a.over);
  for (const { layer, y, over } of rows) {
    if (over) { pen.fillStyle = RED; pen.fillRect(left - 6, y - rowHeight / 2, 4, rowHeight); }
    if (taken.some((other) => Math.abs(other - y) < (rowHeight >= 12 ? 12 : over ? 13 : 22))) continue;
    taken.push(y);
    const bold = layer === chosen;
    write(pen, data.layers[layer], left - 16, y, { align: "right", colour: over ? RED : bold ? INK : DIM, bold, room: left - 16 });
    if (bold) write(pen, "\u25b8", left - 7, y, { align: "right", colour: INK });
  }
}

function drawCurve(pen, map, x) {
  const top = 8, height = 120, n = map.spans.length, own = map.rows.get(chosen) || [];
  const median = map.spans.map((_, c) => {
    const values = view.layers.map((layer) => map.rows.get(layer)?.[c]).filter(Number.isFinite).sort((a, b) => a - b);
    return values[values.length >> 1];
  });
  const scale = scaleOf([own, median, map.limit === null ? [] : [0, map.limit]]);
  const px = (c) => x + (c + 0.5) * view.width / n, py = (v) => top + (1 - scale.at(v)) * height;
  for (const v of [scale.low, scale.middle, scale.high]) {
    write(pen, show(v), x - 5, py(v), { align: "right" });
    pen.fillStyle = "#e6eaef";
    pen.fillRect(x, Math.round(py(v)), view.width, 1);
  }
  pen.fillStyle = RED;
  for (let i = 0; map.limit !== null && i < view.width - 3; i += 7) pen.fillRect(x + i, Math.round(py(map.limit)), 3, 1);
  for (const [values, colour] of [[median, "#a9b3c1"], [own, "#174a8b"]]) {
    Object.assign(pen, { strokeStyle: colour, lineWidth: 1.4, lineJoin: "round" });
    pen.beginPath();
    values.forEach((v, c) => {
      pen.fillStyle = v === Infinity ? NOT_FINITE : colour;
      if (v === Infinity) pen.fillRect(px(c) - 1, top, 2, height);
      if (!Number.isFinite(v)) return;
      pen.lineTo(px(c), py(v));
      if (n < 50) pen.fillRect(px(c) - 1.5, py(v) - 1.5, 3, 3);
    });
    pen.stroke();
  }
  if (!own.length) write(pen, "not logged for this layer", x + view.width / 2, top + 30, { align: "center" });
  stepAxis(pen, map, x, top + height + 2);
}

function loadColour(row, load) {
  if (row.judged && load === 0) return INK;
  if (!row.judged || load <= data.overload) return blend(CALM, load / data.overload);
  return blend(HOT, Math.log10(load / data.overload));
}

// A row for each layer of experts and a cell for each expert, over the steps that the table judges.
function drawExperts(wanted, left, full) {
  const rows = data.experts.filter((row) => data.layers[row.layer].toLowerCase().includes(wanted));
  byId("load").hidden = !rows.length;
  if (!rows.length) return;
  const width = full - left - 2, rowHeight = clamp(Math.floor(640 / rows.length), 4, 16);
  const pen = begin(byId("experts"), rows.length * rowHeight), every = Math.ceil(12 / rowHeight);
  expertView = { rows, left, width, rowHeight };
  rows.forEach((row, r) => {
    const edge = (c) => left + Math.round(c * width / row.loads.length);
    row.loads.forEach((load, c) => {
      pen.fillStyle = loadColour(row, load);
      pen.fillRect(edge(c), r * rowHeight, edge(c + 1) - edge(c), rowHeight - 1);
    });
    if (r % every === 0) write(pen, data.layers[row.layer], left - 16, r * rowHeight + Math.max(6, rowHeight / 2), { align: "right", room: left - 16 });
  });
}

async function draw() {
  const stat = byId("stat").value, maps = data.maps.filter((map) => map.stat === stat);
  await Promise.all(maps.map((map) => (map.ready ??= unpack(map))));
  if (stat !== byId("stat").value) return;
  const wanted = byId("filter").value.toLowerCase(), full = byId("maps").clientWidth;
  const layers = data.layers.map((_, i) => i)
    .filter((i) => data.layers[i].toLowerCase().includes(wanted) && maps.some((map) => map.rows.has(i)));
  const longest = layers.reduce((most, i) => Math.max(most, data.layers[i].length), 0);
  const left = Math.round(clamp(longest * 6.6 + 20, 60, full * 0.24));
  const width = Math.max(20, Math.floor((full - left - 2 - GAP * (maps.length - 1)) / maps.length));
  view = { maps, layers, left, width, rowHeight: clamp(Math.floor(640 / layers.length), 2, 16) };
  const pen = begin(byId("maps"), TOP + layers.length * view.rowHeight + AXIS), curves = begin(byId("curves"), 130 + AXIS);
  maps.forEach((map, i) => {
    drawMap(pen, map, left + i * (width + GAP));
    drawCurve(curves, map, left + i * (width + GAP));
  });
  drawLabels(pen);
  drawExperts(wanted, left, full);
  const key = Object.assign(document.createElement("span"), { className: "dim", textContent: " in blue, the median layer in grey" });
  byId("chosen").replaceChildren(`${stat} of ${data.layers[chosen]}`, key);
  const steps = data.stepsPerColumn * Math.max(...maps.map((map) => map.merge));
  byId("hint").textContent = !layers.length ? "No layer matches."
    : `Click a row for its curves. ${steps > 1 ? `A cell is the most extreme of up to ${steps} logged steps. ` : ""}Magenta is NaN or inf.`;
}

function pointedAt(event) {
  if (!view) return {};
  const x = event.offsetX - view.left, slot = view.width + GAP;
  const layer = view.layers[Math.floor((event.offsetY - TOP) / view.rowHeight)], map = view.maps[Math.floor(x / slot)];
  return { layer, map: x % slot < view.width ? map : undefined, across: (x % slot) / view.width };
}

function hover(event) {
  const { layer, map, across } = pointedAt(event), tip = byId("tip");
  tip.hidden = layer === undefined;
  if (tip.hidden) return;
  tip.textContent = data.layers[layer];
  if (map?.rows.has(layer)) {
    const n = map.spans.length, c = Math.floor(across * n / map.merge) * map.merge;
    const first = map.spans[c][0], last = map.spans[Math.min(c + map.merge, n) - 1][1];
    const v = merged(map, map.rows.get(layer), c, map.merge);
    tip.textContent += `\n${map.tensor} ${map.stat}: ${Number.isNaN(v) ? "not logged" : show(v)}\n`
      + (first === last ? `step ${first}` : `steps ${first} to ${last}`);
  }
  placeTip(tip, event);
}

function hoverExpert(event) {
  const { rows, left, width, rowHeight } = expertView, row = rows[Math.floor(event.offsetY / rowHeight)], tip = byId("tip");
  tip.hidden = row === undefined;
  if (tip.hidden) return;
  const c = Math.floor((event.offsetX - left) / width * row.loads.length);
  tip.textContent = data.layers[row.layer];
  if (c in row.loads) tip.textContent += `\nexpert ${row.indices[c]}: ${show(row.loads[c])} times the mean`;
  placeTip(tip, event);
}

function placeTip(tip, event) {
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24))}px`;
  tip.style.top = `${event.clientY + 14}px`;
}

function choose(layer) {
  if (layer === undefined) return;
  chosen = layer;
  draw();
}

for (const stat of new Set(data.maps.map((map) => map.stat))) byId("stat").add(new Option(stat, stat));
if (data.start) byId("stat").value = data.start.stat;
byId("stat").onchange = byId("filter").oninput = window.onresize = draw;
byId("maps").onmousemove = hover;
byId("experts").onmousemove = hoverExpert;
byId("maps").onmouseleave = byId("experts").onmouseleave = () => { byId("tip").hidden = true; };
byId("maps").onclick = (event) => choose(pointedAt(event).layer);
byId("maps").onkeydown = (event) => {
  const move = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (!move || !view) return;
  event.preventDefault();
  choose(view.layers[view.layers.indexOf(chosen) + move]);
};
for (const row of document.querySelectorAll("tr[data-layer]")) {
  row.onclick = () => {
    if (data.maps.some((map) => map.stat === row.dataset.stat)) byId("stat").value = row.dataset.stat;
    byId("filter").value = "";
    choose(Number(row.dataset.layer));
    byId("controls").scrollIntoView();
  };
  row.onkeydown = (event) => { if (event.key === "Enter") row.click(); };
}
if (data.maps.length) draw();
else for (const id of ["controls", "maps", "curves"]) byId(id).style.display = "none";

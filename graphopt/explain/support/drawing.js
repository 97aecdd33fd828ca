"use strict";

// A fusion as an SVG in layers. Each box lists the earlier boxes that it reads.
function drawing(boxes) {
  const [ROW, GAP, MARGIN, LONGEST_CAPTION, SMALLEST_SCALE] = [56, 14, 16, 26, 0.7];

  function shape(tag, attributes, ...children) {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
    made.append(...children);
    return made;
  }

  const places = [];
  for (const box of boxes) {
    const long = box.caption.length > LONGEST_CAPTION;
    const caption = long ? `${box.caption.slice(0, LONGEST_CAPTION - 1)}…` : box.caption;
    const width = Math.max(box.label.length * 7.6, caption.length * 6.4, 40) + 16;
    const layer = Math.max(-1, ...box.reads.map((index) => places[index].layer)) + 1;
    places.push({ box, caption, width, height: caption ? 36 : 24, layer, above: [], below: [] });
  }
  // An input sits just above its first reader.
  places.forEach((place, index) => {
    const readers = places.filter((other) => other.box.reads.includes(index));
    if (place.box.role === "input") place.layer = Math.min(...readers.map((r) => r.layer)) - 1;
  });
  // An edge has a place of its own in each layer that it crosses, so that it passes no box.
  for (const reader of [...places]) {
    for (const index of new Set(reader.box.reads)) {
      let last = places[index];
      while (last !== reader) {
        const layer = last.layer + 1;
        let next = layer === reader.layer ? reader : last.below.find((place) => !place.box);
        if (!next) places.push((next = { width: 0, height: 36, layer, above: [], below: [] }));
        if (!last.below.includes(next)) {
          last.below.push(next);
          next.above.push(last);
        }
        last = next;
      }
    }
  }

  const layers = [];
  places.forEach((place) => (layers[place.layer] ??= []).push(place));
  const mean = (some) => some.reduce((sum, place) => sum + place.x, 0) / some.length;
  function settle(layer, side) {
    layer.forEach((place) => (place.aim = place[side].length ? mean(place[side]) : place.x ?? 0));
    layer.sort((a, b) => a.aim - b.aim);
    let edge = -Infinity;
    for (const place of layer) {
      place.x = Math.max(place.aim, edge + place.width / 2);
      edge = place.x + place.width / 2 + GAP;
    }
    const drift = layer.reduce((sum, place) => sum + place.x - place.aim, 0) / layer.length;
    layer.forEach((place) => (place.x -= drift));
  }
  for (let round = 0; round < 3; round++) {
    layers.forEach((layer) => settle(layer, "above"));
    [...layers].reverse().forEach((layer) => settle(layer, "below"));
  }

  const left = Math.min(...places.map((place) => place.x - place.width / 2)) - MARGIN;
  const width = Math.max(...places.map((place) => place.x + place.width / 2)) + MARGIN - left;
  const height = layers.length * ROW + MARGIN;
  const svg = shape("svg", { width, height, viewBox: `${left} 0 ${width} ${height}`, role: "img" });
  svg.style.minWidth = `${SMALLEST_SCALE * width}px`;
  const middle = (place) => MARGIN / 2 + (place.layer + 0.5) * ROW;
  for (const place of places) {
    const { box, x } = place;
    const [top, bottom] = [middle(place) - place.height / 2, middle(place) + place.height / 2];
    for (const next of place.below) {
      const end = middle(next) - next.height / 2;
      const bend = (bottom + end) / 2;
      const d = `M${x} ${box ? bottom : top}V${bottom}C${x} ${bend} ${next.x} ${bend} ${next.x} ${end}`;
      svg.prepend(shape("path", { d }));
    }
    if (!box) continue;
    const frame = { x: x - place.width / 2, y: top, width: place.width, height: place.height, rx: 6 };
    svg.append(shape(
      "g",
      { class: box.role },
      shape("title", {}, box.title),
      shape("rect", frame),
      shape("text", { x, y: top + 16 }, box.label),
      shape("text", { x, y: top + 29, class: "caption" }, place.caption),
    ));
  }
  return svg;
}

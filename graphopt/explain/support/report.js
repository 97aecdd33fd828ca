
// Nothing here parses HTML: a string becomes a text node, so a name from a model stays text.
const data = JSON.parse(document.getElementById("data").textContent);
const LINES_AT_ONCE = 400;
const TOPICS = {
  "cuda.cu": "CUDA",
  "cpu.cc": "CPU",
  "cuda.loops": "CUDA loops",
  "cpu.loops": "CPU loops",
  "cuda.domains": "CUDA domains",
  "cpu.domains": "CPU domains",
  "cuda.resources": "Registers",
  "cuda.launch.cc": "Launcher",
  "nodes.ir": "Nodes",
};

function make(description, ...children) {
  const [tag, ...classes] = description.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children);
  return made;
}

const add = (section, ...children) => document.getElementById(section).append(...children);
const number = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 3);
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB"][power]}`;
}

function bar(description, share) {
  const made = make(description);
  made.style.width = `${100 * share}%`;
  return made;
}

// A column is a class for its cells, and a title.
function table(columns, rows) {
  const row = (tag, cells) => make("tr", ...cells.map((cell, i) => make(tag + columns[i][0], cell)));
  const head = row("th", columns.map((column) => column[1]));
  return make("div.scrolling", make("table", head, ...rows.map((cells) => row("td", cells))));
}

function codeLine(line, signed) {
  const sign = signed ? { "+": ".added", "-": ".removed" }[line.trimStart()[0]] ?? "" : "";
  const comment = sign ? -1 : line.search(/  # |^\s*(\/\/|# )/);
  if (comment < 0) return make(`div${sign}`, line);
  return make("div", line.slice(0, comment), make("span", line.slice(comment)));
}

// Lines are added as they are scrolled to, and the filter searches them all.
function code(lines, signed = false) {
  const [box, filter, count] = [make("div.code"), make("input"), make("span")];
  Object.assign(filter, { type: "search", placeholder: "Filter lines", ariaLabel: "Filter lines" });
  box.tabIndex = 0;
  let matching;
  function extend() {
    const next = matching.slice(box.childElementCount, box.childElementCount + LINES_AT_ONCE);
    box.append(...next.map((line) => codeLine(line, signed)));
  }
  filter.oninput = () => {
    const wanted = filter.value.toLowerCase();
    matching = lines.filter((line) => line.toLowerCase().includes(wanted));
    count.textContent = `${wanted ? `${number(matching.length)} of ` : ""}${counted(lines.length, "line")}`;
    box.replaceChildren();
    extend();
  };
  box.onscroll = () => box.scrollHeight - box.scrollTop < 3 * box.clientHeight && extend();
  filter.oninput();
  return make("div", make("div.tools", filter, count), box);
}

// Buttons, and below them what the pressed one builds.
function chooser(choices) {
  const shown = make("div");
  const buttons = choices.map(([label, build]) => {
    const button = make("button", label);
    button.onclick = () => {
      buttons.forEach((each) => each.setAttribute("aria-pressed", each === button));
      shown.replaceChildren(build());
    };
    return button;
  });
  buttons[0].onclick();
  return make("div", make("div.choices", ...buttons), shown);
}

function folded(summary, build) {
  const details = make("details", summary);
  details.addEventListener("toggle", () => details.append(build()), { once: true });
  return details;
}

function showSummary() {
  const { nodes, bytes } = data;
  const card = (title, value, tone = "") => make("div.card", title, make(`b${tone}`, value));
  const stages = [nodes.before, nodes.simplified, ...(data.fusions ? [nodes.after] : [])];
  const most = Math.max(1, ...data.operators.flatMap((row) => row.slice(1)));
  const operators = data.operators.map(([name, before, after]) => [
    name,
    number(before),
    number(after),
    make("div", bar("div.bar.before", before / most), bar("div.bar", after / most)),
  ]);
  const ends = (role) => data[`${role}s`].map((end) => [role, end.name, end.type]);
  const rows = (cells) => cells.map((row) => make("tr", ...row.map((cell) => make("td", cell))));
  const fault = rows(data.fault);
  document.title = `${data.model} - graphopt`;
  add(
    "summary",
    make("h1", data.model),
    make("p", `graphopt ${data.graphopt}, --target ${data.target}`),
    make(
      "div.cards",
      card(`Nodes: before, simplified${data.fusions ? ", fused" : ""}`, stages.map(number).join(" → ")),
      card("Size", `${size(bytes.before)} → ${size(bytes.after)}`),
      card("Fusions", `${number(data.fusions)}, in ${counted(data.kernels.length, "kernel")}`),
      card("Verification", data.status, `.${data.status}`),
    ),
    make("table", ...rows(data.account)),
    make("p", data.notes.join("; ")),
    fault.length ? make("div.fault", make("table", ...fault)) : "",
    make(
      "div.columns",
      make(
        "div",
        make("h3", "Operators"),
        table([["", "Operator"], [".number", "Before"], [".number", "After"], [".bars", ""]], operators),
      ),
      make(
        "div",
        make("h3", "Interface"),
        table([["", "Role"], ["", "Name"], ["", "Type"]], [...ends("input"), ...ends("output")]),
      ),
    ),
  );
}

function showPasses() {
  const most = Math.max(1, ...data.passes.map((pass) => pass.nodes));
  const cells = (first, ...rest) => [make("div", first), ...rest.map((c) => make("div.number", c))];
  add(
    "passes",
    make("p", "Each run of a pass that changed something. Open one for its diff and its rewrites."),
    make("div.step.head", ...cells("Step", "Nodes", "Change", "Rewrites", "Time")),
  );
  data.passes.forEach((pass, step) => {
    const change = step && pass.nodes - data.passes[step - 1].nodes;
    const row = cells(
      `${String(step).padStart(3, "0")} ${pass.name}`,
      number(pass.nodes),
      change ? `${change > 0 ? "+" : "−"}${number(Math.abs(change))}` : "",
      pass.rewrites ? number(pass.rewrites) : "",
      `${(pass.seconds * 1000).toFixed(1)} ms`,
    );
    const views = [["Diff", () => code(pass.diff, true)]];
    if (pass.log.length) views.push(["Rewrites", () => code(pass.log, true)]);
    const summary = make("summary.step", ...row, make("div", bar("div.bar", pass.nodes / most)));
    add("passes", folded(summary, () => (step ? chooser(views) : code(data.listings.Before))));
  });
}

function fusion(kernel) {
  const topics = Object.entries(TOPICS).filter(([file]) => file in kernel.texts);
  const lines = (file) => kernel.texts[file].trimEnd().split("\n");
  const texts = chooser(topics.map(([file, label]) => [label, () => code(lines(file))]));
  return make(
    "div",
    make("h3", `${kernel.name}, used ${counted(kernel.uses, "time")}`),
    make("div.fusion", make("div.picture", drawing(kernel.boxes)), texts),
  );
}

function showFusions() {
  const label = (kernel) => `${number(kernel.uses)} × ${kernel.name.slice(0, -12)}`;
  const choices = data.kernels.map((kernel) => [label(kernel), () => fusion(kernel)]);
  add("fusions", choices.length ? chooser(choices) : make("p", "Nothing was fused."));
}

function showRefusals() {
  const about = "Nodes that a kernel could hold, and why they were left out or kept apart.";
  add("refusals", make("p", data.refusals.length ? about : "Nothing was refused."));
  for (const [reason, nodes] of data.refusals) {
    const summary = make("summary", make("b", `${number(nodes.length)} × `), reason);
    add("refusals", folded(summary, () => code(nodes)));
  }
}

showSummary();
showPasses();
showFusions();
showRefusals();
add("listing", chooser(Object.entries(data.listings).map(([name, lines]) => [name, () => code(lines)])));

"use strict";

function scaled(value, step, units) {
  let unit = 0;
  for (; value >= step && unit + 1 < units.length; unit++) value /= step;
  return `${Number(value.toPrecision(value < 1000 ? 3 : 4))} ${units[unit]}`;
}
const bytes = (count) => scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
const duration = (ns) => (ns < 120e9 ? scaled(ns, 1000, ["ns", "µs", "ms", "s"]) : scaled(ns / 60e9, 60, ["min", "h"]));

// A link to a closed line opens it, even if the address already names it.
function show(line) {
  if (!line?.matches("details")) return;
  line.open = true;
  location.hash = line.id;
  line.scrollIntoView();
}
document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (link) show(document.getElementById(link.hash.slice(1)));
});
show(document.getElementById(location.hash.slice(1)));

// Memory that stays explains a rise, so it is preferred to a block that was freed again: when it was
// allocated within `reach` of the time, and all through the span in which its line keeps allocating.
function lineAt(allocations, time, reach) {
  const staying = allocations.filter(([, , stays]) => stays);
  const [start, line] = staying.findLast(([start]) => start <= time + reach) ?? [];
  const goesOn = staying.some(([later, other]) => later > time && other === line);
  if (goesOn || start >= time - reach) return line;
  return allocations.findLast(([start]) => start <= time)?.[1];
}

const UNITS = { KiB: 2 ** 10, MiB: 2 ** 20, GiB: 2 ** 30, TiB: 2 ** 40, PiB: 2 ** 50, µs: 1e3, ms: 1e6, s: 1e9, min: 60e9, h: 3600e9 };
function figureOf(text) {
  const [number, unit] = text.replaceAll(",", "").split(" ");
  const value = parseFloat(number) * (UNITS[unit] ?? 1);
  return Number.isNaN(value) ? -Number.MAX_VALUE : value;
}

// A first click puts the largest figure first, or the first name, and a second click reverses that.
for (const header of document.querySelectorAll("th")) {
  header.addEventListener("click", () => {
    const isFigure = header.matches(".figure");
    const wasDescending = header.ariaSort ? header.ariaSort === "descending" : !isFigure;
    for (const other of header.parentElement.cells) other.ariaSort = null;
    header.ariaSort = wasDescending ? "ascending" : "descending";
    const text = (row) => row.cells[header.cellIndex].textContent.trim();
    const compare = (a, b) => (isFigure ? figureOf(a) - figureOf(b) : a.localeCompare(b, "en", { numeric: true }));
    const body = header.closest("table").tBodies[0];
    body.append(...[...body.rows].sort((a, b) => compare(text(a), text(b)) * (wasDescending ? 1 : -1)));
  });
}

for (const plot of document.querySelectorAll(".plot")) {
  const output = plot.parentElement.querySelector("output");
  const cursor = plot.querySelector(".cursor");
  const peak = output.value;
  let changes, allocations;

  function read(event) {
    changes ??= JSON.parse(plot.dataset.changes);
    allocations ??= JSON.parse(plot.dataset.allocations);
    const box = plot.getBoundingClientRect();
    const share = Math.max(0, (event.clientX - box.left) / box.width);
    const time = Math.min(share * plot.dataset.axis, plot.dataset.end);
    const latest = (steps) => steps.findLast(([start]) => start <= time) ?? [];
    const [, inUse, held] = latest(changes);
    return { time, inUse, held, line: document.getElementById(`line-${lineAt(allocations, time, plot.dataset.axis / 100)}`) };
  }

  plot.addEventListener("pointermove", (event) => {
    const { time, inUse, held, line } = read(event);
    const place = line ? `, after ${line.querySelector("b").textContent}` : "";
    output.value = `${duration(time)}: ${bytes(inUse)} in use, ${bytes(held)} with cache${place}`;
    plot.style.cursor = line ? "pointer" : "";
    cursor.style.left = `${(100 * time) / plot.dataset.axis}%`;
    cursor.hidden = false;
  });
  plot.addEventListener("pointerleave", () => {
    output.value = peak;
    cursor.hidden = true;
  });
  plot.addEventListener("click", (event) => {
    if (!event.target.closest("a")) show(read(event).line);
  });
}

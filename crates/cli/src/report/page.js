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
    return { time, inUse, held, line: document.getElementById(`line-${latest(allocations)[1]}`) };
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

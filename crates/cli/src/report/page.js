"use strict";

function scaled(value, step, units) {
  let unit = 0;
  for (; value >= step && unit + 1 < units.length; unit++) value /= step;
  return `${Number(value.toPrecision(value < 1000 ? 3 : 4))} ${units[unit]}`;
}
const bytes = (count) => scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
const duration = (ns) => (ns < 120e9 ? scaled(ns, 1000, ["ns", "µs", "ms", "s"]) : scaled(ns / 60e9, 60, ["min", "h"]));

for (const plot of document.querySelectorAll(".plot")) {
  const output = plot.parentElement.querySelector("output");
  const cursor = plot.querySelector(".cursor");
  const peak = output.value;
  let changes;
  plot.addEventListener("pointermove", (event) => {
    changes ??= JSON.parse(plot.dataset.changes);
    const box = plot.getBoundingClientRect();
    const share = Math.max(0, (event.clientX - box.left) / box.width);
    const time = Math.min(share * plot.dataset.axis, plot.dataset.end);
    const [, inUse, held] = changes.findLast(([start]) => start <= time);
    output.value = `${duration(time)}: ${bytes(inUse)} in use, ${bytes(held)} with cache`;
    cursor.style.left = `${(100 * time) / plot.dataset.axis}%`;
    cursor.hidden = false;
  });
  plot.addEventListener("pointerleave", () => {
    output.value = peak;
    cursor.hidden = true;
  });
}

// A card with one figure and its chart. Pointing at the chart shows the values of that moment.

import { clock, el } from "./format.js";

const SVG = "http://www.w3.org/2000/svg";

function shape(tag, attributes) {
  const node = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

// The next round number at or above the value, so that the scale seldom changes.
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value * 0.999);
}

// A missing value breaks the line, so this returns each unbroken run of points.
function runs(values, point) {
  const found = [[]];
  values.forEach((value, at) => (value == null ? found.push([]) : found.at(-1).push(point(at))));
  return found.filter((run) => run.length);
}

export class Chart {
  constructor(title) {
    this.figure = el("p", "figure");
    this.keys = el("p", "keys");
    this.top = el("span", "top");
    this.from = el("span");
    this.until = el("span");
    this.svg = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" });
    this.svg.setAttribute("aria-label", `Chart: ${title}`);
    const plot = el("div", "plot", this.top, this.svg);
    const axis = el("p", "axis", this.from, this.until);
    this.node = el("article", "card chart", el("h2", "", title), this.figure, this.keys, plot, axis);
    plot.onpointermove = (event) => this.point(event.clientX);
    plot.onpointerleave = () => this.point(null);
  }

  point(x) {
    const box = this.svg.getBoundingClientRect();
    this.pointer = x == null ? null : (x - box.left) / box.width;
    this.draw(this.data);
  }

  // `series` lists { name, color, values, now, fill }, and `least` is the scale's smallest top.
  draw(data) {
    const { times, figure, unit, series, format, least } = (this.data = data);
    const end = times.at(-1) ?? 0;
    const minutes = [1, 2, 5].find((each) => each * 60 >= end - (times[0] ?? 0)) ?? 10;
    const x = (at) => 100 - ((end - times[at]) / (minutes * 60)) * 100;
    const top = ceiling(Math.max(least, ...series.flatMap((each) => each.values)));

    const shapes = series.toReversed().flatMap(({ color, values, fill }) =>
      runs(values, (at) => [x(at), 100 - (values[at] / top) * 100]).flatMap((run) => {
        const line = `M${run.join("L")}h0`;
        const area = `${line}V100H${run[0][0]}Z`;
        const stroke = shape("path", { d: line, class: `line ${color}` });
        return fill ? [shape("path", { d: area, class: `area ${color}` }), stroke] : [stroke];
      }),
    );
    const at = this.pointer == null ? -1 : times.findIndex((_, i) => x(i) >= this.pointer * 100 - 1);
    if (at >= 0) shapes.push(shape("path", { d: `M${x(at)},0V100`, class: "line cursor" }));

    this.svg.replaceChildren(...shapes);
    this.figure.replaceChildren(el("strong", "", figure), ` ${unit}`);
    this.keys.replaceChildren(
      ...series.map(({ name, color, values, now }) =>
        el("span", `key ${color}`, `${name} `, el("b", "", format(at < 0 ? now : values[at]))),
      ),
    );
    this.top.textContent = format(top);
    this.from.textContent = `${minutes} min ago`;
    this.until.textContent = at < 0 ? "now" : clock(times[at]);
  }
}

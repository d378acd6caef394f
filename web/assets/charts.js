// Draws the charts that the server describes, with one time axis and one cursor for all.

/**
 * @typedef {(number | null)[]} Values A gap is null
 *
 * @typedef {object} Trace
 * @property {string} name
 * @property {"area" | "line" | "stacked" | "row"} style
 * @property {number} from The first value's second
 * @property {number} interval
 * @property {Values} values
 * @property {[Values, Values] | null} band
 *
 * @typedef {{label: string, value: number, is_limit: boolean}} Level
 * @typedef {{kind: "step" | "mark" | "event", label: string, at: string, until: string | null}} TimelineEvent
 *
 * @typedef {object} Chart
 * @property {string} id
 * @property {string} unit
 * @property {[number, number]} span
 * @property {boolean} is_elapsed
 * @property {Trace[]} traces
 * @property {Level[]} levels
 * @property {TimelineEvent[]} events
 *
 * @typedef {HTMLElement & {on: (event: string, handler: (change: Record<string, string | number>) => void) => void}} Plot
 * @typedef {{react: (plot: Element, data: object[], layout: object, config: object) => void}} Plotter
 */

const COLOURS = ["#3b82dc", "#e08a1e", "#2fa36b", "#a266d6", "#d6558a", "#1fa5b3"];
/** The kinds of code. Each has the same colour in every chart and in the page's bars. */
const OWNERS = ["the program", "MPI", "maths libraries", "other libraries", "the kernel"];
const LIMIT_COLOUR = "#d65252";
/** All charts have the same margins, so that the cursor can be placed without asking plotly. */
const MARGIN = { l: 70, r: 26, t: 10, b: 24, autoexpand: false };
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

/** The zoomed range in seconds, unless the server handles the zoom. @type {[number, number] | null} */
let zoom = null;

function palette() {
  const isDark = (document.documentElement.style.colorScheme || (systemIsDark.matches ? "dark" : "")) === "dark";
  const [ink, rule, paper, cold] = isDark ? ["#9ba1aa", "#33363c", "#1f2125", "#262c36"] : ["#646a73", "#ecebe6", "#ffffff", "#e3edf9"];
  return { ink, rule, paper, cold };
}

/**
 * Escapes a name, since plotly interprets HTML tags and a mount point can contain anything.
 * @param {string} text
 */
function asText(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
}

/**
 * @param {Chart} chart
 * @param {number} second
 */
function place(chart, second) {
  return chart.is_elapsed ? second / elapsedUnit(chart)[0] : new Date(second * 1000);
}

/**
 * @param {Chart} chart
 * @returns {[number, string]}
 */
function elapsedUnit({ span }) {
  return span[1] > 3 * 3600 ? [3600, " h"] : span[1] > 300 ? [60, " min"] : [1, " s"];
}

/**
 * @param {Chart} chart
 * @param {Trace} trace
 */
function times(chart, trace) {
  return trace.values.map((_, n) => place(chart, trace.from + n * trace.interval));
}

/**
 * @param {Chart} chart
 * @param {Trace} trace
 * @param {string} colour
 */
function line(chart, trace, colour) {
  const y = trace.values;
  // A point between two gaps has no line to show it.
  const sizes = y.map((value, n) => (value !== null && (y[n - 1] ?? y[n + 1] ?? null) === null ? 7 : 0));
  // Plotly would fill across a gap, which would draw data where there is none.
  const isWhole = !y.slice(y.findIndex((value) => value !== null), y.findLastIndex((value) => value !== null)).includes(null);
  const range = trace.band ? " (%{customdata[0]:,.2~f} to %{customdata[1]:,.2~f})" : "";
  return {
    name: asText(trace.name),
    x: times(chart, trace),
    y,
    customdata: trace.band?.[0].map((low, n) => [low, trace.band?.[1][n]]),
    mode: sizes.some(Boolean) ? "lines+markers" : "lines",
    marker: { size: sizes, opacity: 1, line: { width: 0 } },
    line: { color: colour, width: trace.style === "stacked" ? 0.6 : 1.8 },
    ...(trace.style === "stacked" && isWhole
      ? { stackgroup: "all", fillcolor: `${colour}99` }
      : { fill: trace.style === "area" && isWhole ? "tozeroy" : "none", fillcolor: `${colour}26` }),
    hovertemplate: `%{y:,.2~f} ${asText(chart.unit)}${range}`,
  };
}

/**
 * Builds the min-max band, as one outline for each stretch between gaps.
 * @param {Chart} chart
 * @param {Trace} trace
 * @param {string} colour
 */
function band(chart, trace, colour) {
  if (!trace.band) return [];
  const [[low, high], at] = [trace.band, times(chart, trace)];
  const corners = [];
  for (let start = 0, end = 0; end <= low.length; end++) {
    if ((low[end] ?? null) !== null) continue;
    const points = Array.from({ length: end - start }, (_, n) => start + n);
    corners.push(...points.map((n) => [at[n], high[n]]), ...points.reverse().map((n) => [at[n], low[n]]), [null, null]);
    start = end + 1;
  }
  return [{
    x: corners.map(([x]) => x), y: corners.map(([, y]) => y), mode: "lines", fill: "toself", fillcolor: `${colour}30`,
    line: { color: `${colour}66`, width: 0.5 }, hoverinfo: "skip",
  }];
}

/** @param {Chart} chart */
function heatMap(chart) {
  const most = chart.traces.reduce((all, row) => Math.max(all, ...row.values.map(Number)), 0);
  return {
    type: "heatmap",
    x: times(chart, chart.traces[0]),
    y: chart.traces.map((row) => asText(row.name)),
    z: chart.traces.map((row) => row.values),
    zmin: 0,
    zmax: chart.unit === "%" ? 100 : most || 1,
    hoverongaps: false,
    colorscale: [[0, palette().cold], [1, COLOURS[0]]],
    colorbar: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom", ypad: 8, lenmode: "pixels", len: 220,
      thickness: 6, outlinewidth: 0, nticks: 3, ticksuffix: ` ${asText(chart.unit)}` },
    hovertemplate: `%{y}: %{z:,.2~f} ${asText(chart.unit)}<extra></extra>`,
  };
}

/**
 * Builds the timeline. Steps are bars, marks and events are points, and each kind has its own row.
 * @param {Chart} chart
 * @param {number} width In pixels
 */
function timeline({ events, span }, width) {
  const clamp = (/** @type {string | null} */ at) => new Date(Math.min(Math.max(at ? Date.parse(at) : Infinity, span[0] * 1000), span[1] * 1000));
  const isShown = (/** @type {TimelineEvent} */ { kind, at, until }) =>
    Date.parse(at) <= span[1] * 1000 + 2000 && (kind === "step" && !until || Date.parse(until ?? at) >= span[0] * 1000 - 2000);
  return ["step", "mark", "event", "alert"].flatMap((kind, n) => {
    const all = events.filter((event) => event.kind === kind && isShown(event));
    const [y, text] = [`${kind}s`, all.map(({ label }) => asText(label))];
    const bars = {
      x: all.flatMap(({ at, until }) => [clamp(at), clamp(until), null]), y: all.flatMap(() => [y, y, null]),
      mode: "lines", line: { color: `${COLOURS[n]}66`, width: 9 }, hoverinfo: "skip",
    };
    // A label that would overlap the previous one is shown only on hover.
    let taken = -Infinity;
    const labels = all.map(({ at, label }, place) => {
      const pixel = ((clamp(at).getTime() / 1000 - span[0]) / (span[1] - span[0])) * width;
      if (pixel < taken) return "";
      taken = pixel + 7 * label.length + 12;
      return text[place];
    });
    const points = {
      x: all.map(({ at }) => clamp(at)), y: all.map(() => y), text: labels, mode: "markers+text",
      hovertext: all.map(({ at }) => text.filter((_, other) => Math.abs(clamp(all[other].at).getTime() - clamp(at).getTime()) < 1000).slice(0, 8).join("<br>")),
      textposition: all.map(({ at }) => (Date.parse(at) / 1000 > 0.1 * span[0] + 0.9 * span[1] ? "top left" : "top right")),
      marker: { color: COLOURS[n], size: 9, symbol: kind === "step" ? "square" : "diamond" }, cliponaxis: false,
      hovertemplate: "%{hovertext}<br>%{x}<extra></extra>",
    };
    return all.length === 0 ? [] : kind === "step" ? [bars, points] : [points];
  });
}

/**
 * @param {Chart} chart
 * @param {boolean} hasRows
 */
function layout(chart, hasRows) {
  const { ink, rule, paper } = palette();
  const colour = (/** @type {Level} */ level) => (level.is_limit ? LIMIT_COLOUR : ink);
  const [first, last] = zoom ?? chart.span;
  // Give the y axis a minimum range, or noise would be scaled up to fill the chart.
  const top = Math.max(...chart.levels.map((level) => level.value * 1.14), chart.unit === "%" ? 10 : 1);
  const valueAxis = {
    gridcolor: rule, zerolinecolor: rule, rangemode: "tozero", autorangeoptions: { include: top },
    title: { text: asText(chart.unit), standoff: 8, font: { size: 11 } },
  };
  const timeAxis = {
    type: "date",
    tickformat: last - first < 900 ? "%H:%M:%S" : last - first < 86400 ? "%H:%M" : "%b %e %H:%M",
    hoverformat: "%b %e, %H:%M:%S",
  };
  const marks = hasRows ? [] : chart.events.map(({ at }) => new Date(at));
  return {
    margin: { ...MARGIN, t: hasRows ? 38 : MARGIN.t },
    paper_bgcolor: paper,
    plot_bgcolor: paper,
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: ink },
    hovermode: hasRows ? "closest" : "x",
    showlegend: false,
    xaxis: {
      showgrid: false, zeroline: false, ticks: "", nticks: innerWidth < 600 ? 3 : 6, tickangle: 0, ticklabelstandoff: 6,
      range: [first, last].map((second) => place(chart, second)),
      ...(chart.is_elapsed ? { ticksuffix: elapsedUnit(chart)[1] } : timeAxis),
    },
    yaxis: { fixedrange: true, ticklabelstandoff: 5, ...(hasRows ? { type: "category", autorange: "reversed", showgrid: false, nticks: 20 } : valueAxis) },
    shapes: [
      ...chart.levels.map((level) => ({
        type: "line", xref: "paper", x0: 0, x1: 1, y0: level.value, y1: level.value,
        line: { color: colour(level), width: 1.2, dash: level.is_limit ? "dash" : "dot" },
      })),
      ...marks.map((at) => ({ type: "line", yref: "paper", y0: 0, y1: 1, x0: at, x1: at, line: { color: `${ink}80`, width: 1, dash: "dot" } })),
    ],
    annotations: chart.levels.map((level) => ({
      text: level.label, xref: "paper", x: level.is_limit ? 0 : 1, y: level.value, yanchor: "bottom",
      showarrow: false, font: { color: colour(level) },
    })),
  };
}

/**
 * Applies one chart's zoom to all charts at once. A job's page then fetches finer points.
 * @param {Chart} chart
 * @param {Record<string, string | number>} change
 */
function onZoom(chart, change) {
  const second = (/** @type {string | number} */ end) =>
    chart.is_elapsed ? Number(end) * elapsedUnit(chart)[0] : Date.parse(String(end).padEnd(16, " 00:00".slice(String(end).length - 10)).replace(" ", "T")) / 1000;
  const [from, to] = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
  if (from !== undefined && to !== undefined) zoomTo([Math.floor(second(from)), Math.ceil(second(to))]);
}

/** @param {[number, number] | null} seconds */
function zoomTo(seconds) {
  zoom = seconds;
  drawSeen();
  if (!document.querySelector("[data-zoomable]")) {
    document.dispatchEvent(new CustomEvent("anthill:zoom", { detail: seconds }));
    return;
  }
  const address = new URL(location.href);
  ["from", "to"].forEach((name, n) => (seconds ? address.searchParams.set(name, String(seconds[n] + n)) : address.searchParams.delete(name)));
  document.dispatchEvent(new CustomEvent("anthill:go", { detail: address.href }));
}

/** What each figure near the viewport was last drawn from. @type {Map<HTMLElement, string>} */
const seen = new Map();

/**
 * Gives each trace a button that hides it, and returns those that show. Plotly's own legend does
 * not wrap on a phone, and cannot be used from the keyboard.
 * @param {HTMLElement} figure
 * @param {[Trace, string][]} traces Each with its colour
 */
function legend(figure, traces) {
  const list = figure.querySelector(".legend");
  return traces.filter(([{ name }, colour]) => {
    let button = [...(list?.children ?? [])].find((one) => one.textContent === name);
    if (!button && name !== figure.querySelector("h2")?.textContent) {
      const made = Object.assign(document.createElement("button"), { ariaPressed: "true" });
      made.append(Object.assign(document.createElement("i"), { style: `background: ${colour}` }), name);
      made.addEventListener("click", () => {
        made.ariaPressed = String(made.ariaPressed === "false");
        seen.set(figure, "");
        draw(figure);
      });
      button = list?.appendChild(made);
    }
    return button?.ariaPressed !== "false";
  });
}

/** @param {HTMLElement} figure */
function draw(figure) {
  const source = `${zoom} ${palette().paper} ${figure.dataset.chart}`;
  const plot = /** @type {Plot | null} */ (figure.querySelector(".plot"));
  if (!plot || seen.get(figure) === source) return;
  seen.set(figure, source);
  /** @type {Chart} */
  const chart = JSON.parse(figure.dataset.chart ?? "");
  const isNew = !plot.on;
  if (isNew && chart.traces.length + chart.events.length === 0) return;
  const hasRows = (chart.traces[0]?.style ?? "row") === "row";
  const colour = (/** @type {Trace} */ trace, /** @type {number} */ n) => COLOURS[trace.style === "stacked" ? OWNERS.indexOf(trace.name) : n % COLOURS.length];
  const shown = hasRows ? [] : legend(figure, chart.traces.map((trace, n) => [trace, colour(trace, n)]));
  const data = hasRows
    ? chart.traces.length > 0 ? [heatMap(chart)] : timeline(chart, plot.clientWidth - MARGIN.l - MARGIN.r)
    : [...shown.map((one) => line(chart, ...one)), ...shown.flatMap((one) => band(chart, ...one))];
  const plotter = /** @type {Plotter} */ (Reflect.get(window, "Plotly"));
  plotter.react(plot, data, layout(chart, hasRows), { displayModeBar: false, responsive: true, doubleClick: false, showTips: false });
  if (isNew) {
    plot.on("plotly_relayout", (change) => onZoom(chart, change));
    plot.on("plotly_doubleclick", () => zoomTo(null));
    plot.addEventListener("pointermove", (event) => moveCursor(plot, event.clientX));
    plot.addEventListener("pointerleave", () => moveCursor(plot, -Infinity));
  }
}

function drawSeen() {
  [...seen.keys()].forEach(draw);
}

/**
 * Puts a line in every chart at the time that the pointer is over.
 * @param {HTMLElement} over
 * @param {number} x
 */
function moveCursor(over, x) {
  const box = over.getBoundingClientRect();
  const share = (x - box.left - MARGIN.l) / (box.width - MARGIN.l - MARGIN.r);
  for (const plot of document.querySelectorAll(".js-plotly-plot")) {
    const cursor = plot.querySelector(".cursor") ?? plot.appendChild(Object.assign(document.createElement("div"), { className: "cursor" }));
    const left = `calc(${MARGIN.l}px + ${share} * (100% - ${MARGIN.l + MARGIN.r}px))`;
    cursor.setAttribute("style", share >= 0 && share <= 1 ? `left: ${left}; top: ${MARGIN.t}px; bottom: ${MARGIN.b}px` : "display: none");
  }
}

// Draw a chart only once it comes near the viewport, since drawing is slow.
const figures = [...document.querySelectorAll("figure")];
const scrolling = new IntersectionObserver((entries) => {
  entries.forEach(({ target, isIntersecting }) => isIntersecting && target instanceof HTMLElement && draw(target));
}, { rootMargin: "400px" });
figures.slice(0, 4).forEach(draw);
figures.forEach((figure) => scrolling.observe(figure));
systemIsDark.addEventListener("change", drawSeen);
let shownQuery = location.search;
document.addEventListener("anthill:change", () => {
  if (shownQuery !== location.search) [shownQuery, zoom] = [location.search, null];
  drawSeen();
});

export {};

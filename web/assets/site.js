// Draws the charts that the server describes, and keeps a live page fresh.

/**
 * @typedef {object} Trace
 * @property {string} name
 * @property {"area" | "line" | "optional" | "row"} style
 * @property {[number, number | null][]} points Unix seconds, and a value or a gap
 *
 * @typedef {{label: string, value: number, is_limit: boolean}} Level
 * @typedef {{id: string, unit: string, span: [number, number], traces: Trace[], levels: Level[]}} Chart
 * @typedef {{react: (plot: Element, data: object[], layout: object, config: object) => void}} Plotter
 */

const REFRESH_MS = 2000;
const COLOURS = ["#3b82dc", "#e08a1e", "#2fa36b", "#a266d6", "#d6558a", "#1fa5b3"];
const LIMIT_COLOUR = "#d65252";
const dark = matchMedia("(prefers-color-scheme: dark)");

/**
 * Plotly reads tags in names, and a mount point can hold anything.
 * @param {string} text
 */
function asText(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
}

/** @param {Trace} trace */
function times(trace) {
  return trace.points.map(([second]) => new Date(second * 1000));
}

/** @param {Trace} trace */
function values(trace) {
  return trace.points.map(([, value]) => value);
}

/**
 * @param {Trace} trace
 * @param {string} colour
 * @param {string} unit
 */
function line(trace, colour, unit) {
  const y = values(trace);
  // A point between two gaps has no line to show it.
  const sizes = y.map((_, n) => ((y[n - 1] ?? y[n + 1] ?? null) === null ? 7 : 0));
  // Plotly would fill across a gap, which would draw data where there is none.
  const filled = trace.style === "area" && !y.slice(1, -1).includes(null);
  return {
    name: asText(trace.name),
    x: times(trace),
    y,
    mode: "lines+markers",
    cliponaxis: false,
    marker: { size: sizes, opacity: 1, line: { width: 0 } },
    line: { color: colour, width: 1.8 },
    fill: filled ? "tozeroy" : "none",
    fillcolor: `${colour}26`,
    visible: trace.style === "optional" ? "legendonly" : true,
    hovertemplate: `%{y:,.2~f} ${unit}`,
  };
}

/** @param {Trace[]} rows */
function heatMap(rows) {
  return {
    type: "heatmap",
    x: times(rows[0]),
    y: rows.map((row) => row.name),
    z: rows.map(values),
    zmin: 0,
    zmax: 100,
    colorscale: [[0, dark.matches ? "#262c36" : "#edf3fb"], [1, COLOURS[0]]],
    colorbar: { thickness: 8, outlinewidth: 0, ticksuffix: "%" },
    hovertemplate: "%{y}: %{z:.0f}%<extra></extra>",
  };
}

/**
 * @param {Chart} chart
 * @param {boolean} isHeatMap
 */
function layout(chart, isHeatMap) {
  const [ink, rule, paper] = dark.matches ? ["#9ba1aa", "#33363c", "#1f2125"] : ["#646a73", "#ecebe6", "#ffffff"];
  const colour = (/** @type {Level} */ level) => (level.is_limit ? LIMIT_COLOUR : ink);
  const [first, last] = chart.span;
  // Without a floor, noise would be blown up to fill the chart.
  const top = Math.max(...chart.levels.map((level) => level.value * 1.14), chart.unit === "%" ? 10 : 1);
  const valueAxis = {
    gridcolor: rule,
    zerolinecolor: rule,
    rangemode: "tozero",
    autorangeoptions: { include: top },
    ticklabelstandoff: 5,
    title: { text: chart.unit, standoff: 6, font: { size: 11 } },
  };
  return {
    uirevision: chart.id,
    margin: { l: 52, r: 26, t: 24, b: 24 },
    paper_bgcolor: paper,
    plot_bgcolor: paper,
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: ink },
    hovermode: isHeatMap ? "closest" : "x unified",
    showlegend: !isHeatMap,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    xaxis: {
      type: "date",
      showgrid: false,
      nticks: 6,
      ticklabelstandoff: 6,
      range: [first, last].map((second) => new Date(second * 1000)),
      tickformat: last - first < 900 ? "%H:%M:%S" : last - first < 86400 ? "%H:%M" : "%b %e %H:%M",
      hoverformat: "%b %e, %H:%M:%S",
    },
    yaxis: { fixedrange: true, ...(isHeatMap ? { autorange: "reversed" } : valueAxis) },
    shapes: chart.levels.map((level) => ({
      type: "line", xref: "paper", x0: 0, x1: 1, y0: level.value, y1: level.value,
      line: { color: colour(level), width: 1.2, dash: level.is_limit ? "dash" : "dot" },
    })),
    annotations: chart.levels.map((level) => ({
      text: level.label, xref: "paper", x: level.is_limit ? 0 : 1, y: level.value, yanchor: "bottom",
      showarrow: false, font: { color: colour(level) },
    })),
  };
}

/** @param {HTMLElement} figure */
function draw(figure) {
  /** @type {Chart} */
  const chart = JSON.parse(figure.dataset.chart ?? "");
  const plot = figure.querySelector(".plot");
  if (!plot || chart.traces.length === 0) return;
  const isHeatMap = chart.traces[0].style === "row";
  const data = isHeatMap
    ? [heatMap(chart.traces)]
    : chart.traces.map((trace, n) => line(trace, COLOURS[n % COLOURS.length], chart.unit));
  const plotter = /** @type {Plotter} */ (Reflect.get(window, "Plotly"));
  plotter.react(plot, data, layout(chart, isHeatMap), { displayModeBar: false, responsive: true });
}

/** @param {ParentNode} page */
function figures(page) {
  return [...page.querySelectorAll("figure")];
}

/** The figures that have come near the window. The others wait, since drawing is slow. */
const seen = new Set(figures(document).slice(0, 4));
const scrolling = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting && target instanceof HTMLElement && !seen.has(target)) {
      seen.add(target);
      draw(target);
    }
  }
}, { rootMargin: "400px" });

/** @param {ParentNode} page */
function useLocalTime(page) {
  for (const time of page.querySelectorAll("time")) {
    time.textContent = new Date(time.dateTime).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
  }
}

/**
 * Takes what has changed from a newer copy of this page, keeping the charts' zoom.
 * @param {Document} newer
 */
function adopt(newer) {
  if (figures(newer).length !== figures(document).length) return location.reload();
  useLocalTime(newer);
  for (const part of newer.querySelectorAll("[data-fresh]")) {
    const old = document.getElementById(part.id);
    // Someone who is copying text, or has tabbed to a link, would lose their place.
    const inUse = old?.querySelector(":focus-visible") || (old && getSelection()?.toString() && getSelection()?.containsNode(old, true));
    if (old && !inUse && old.innerHTML !== part.innerHTML) old.replaceWith(part.cloneNode(true));
  }
  for (const { id, dataset } of figures(newer)) {
    const figure = document.getElementById(id);
    if (figure && figure.dataset.chart !== dataset.chart) {
      figure.dataset.chart = dataset.chart;
      if (seen.has(figure)) draw(figure);
    }
  }
}

async function stayLive() {
  const notice = document.getElementById("freshness");
  let tookMs = 0;
  for (let live = document.querySelector("[data-live]"); live && notice; ) {
    notice.textContent ||= "Updating live";
    // A long job's page costs the collector more, so it asks less often.
    await new Promise((resolve) => setTimeout(resolve, Math.max(REFRESH_MS, 20 * tookMs)));
    if (document.hidden) continue;
    const asked = performance.now();
    const response = await fetch(location.href).catch(() => null);
    tookMs = response ? performance.now() - asked : 0;
    const text = response?.ok ? await response.text().catch(() => null) : null;
    notice.textContent = text === null ? "Not updating: the collector does not answer" : "";
    if (text === null) continue;
    const newer = new DOMParser().parseFromString(text, "text/html");
    adopt(newer);
    live = newer.querySelector("[data-live]");
  }
}

useLocalTime(document);
seen.forEach(draw);
figures(document).forEach((figure) => scrolling.observe(figure));
dark.addEventListener("change", () => seen.forEach(draw));
stayLive();

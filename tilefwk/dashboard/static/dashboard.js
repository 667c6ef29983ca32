// Pages come complete from the server. This draws their charts and keeps running things fresh.

const LIVE_MILLISECONDS = 1500;

function theme() {
  const color = (name) => getComputedStyle(document.body).getPropertyValue(name);
  const axis = {
    automargin: true,
    gridcolor: color("--line"),
    zerolinecolor: color("--line"),
    ticklabelstandoff: 6,
    title: { standoff: 10, font: { size: 12 } },
  };
  return {
    height: 270,
    margin: { l: 8, r: 8, t: 8, b: 8 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: color("--muted") },
    paper_bgcolor: color("--card"),
    plot_bgcolor: color("--card"),
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: axis,
    yaxis: axis,
  };
}

async function drawCharts() {
  const charts = document.querySelectorAll("[data-figure]");
  if (!charts.length) return;
  // Plotly is 5 MB, so only pages with a chart load it.
  await new Promise((onload) => {
    document.head.append(Object.assign(document.createElement("script"), { src: "/static/plotly.min.js", onload }));
  });
  const marks = { bar: [{ marker: { line: { width: 0 } } }], scatter: [{ marker: { size: 8 } }] };
  const template = { layout: theme(), data: marks };
  for (const chart of charts) {
    const { data, layout } = JSON.parse(chart.dataset.figure);
    await Plotly.newPlot(chart, data, { ...layout, template }, { displayModeBar: false, responsive: true });
  }
}

// Swaps the live part for its latest form, and reloads the page when nothing runs any more.
async function followProgress() {
  const shown = document.querySelector("[data-live]");
  if (!shown) return;
  await new Promise((resume) => setTimeout(resume, LIVE_MILLISECONDS));
  const response = await fetch(location.href).catch(() => null);
  if (response?.ok) {
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const latest = page.querySelector("[data-live]");
    if (!latest) return location.reload();
    shown.replaceWith(latest);
  }
  followProgress();
}

drawCharts();
followProgress();

// Pages come complete from the server. This draws their charts and keeps a live page fresh.

const LIVE_MILLISECONDS = 2000;
let plotlyLoaded;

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
  const charts = document.querySelectorAll("[data-figure]:empty");
  if (!charts.length) return;
  // Plotly is 5 MB, so only pages with a chart load it.
  await (plotlyLoaded ??= new Promise((onload) => {
    document.head.append(Object.assign(document.createElement("script"), { src: "/static/plotly.min.js", onload }));
  }));
  const marks = { bar: [{ marker: { line: { width: 0 } } }], scatter: [{ marker: { size: 8 } }] };
  const template = { layout: theme(), data: marks };
  for (const chart of charts) {
    const { data, layout } = JSON.parse(chart.dataset.figure);
    await Plotly.newPlot(chart, data, { ...layout, template }, { displayModeBar: false, responsive: true });
  }
}

const keyOf = (node) => node.nodeName + (node.id ?? "");

// Brings `shown`, which the server sent as `before`, to `latest`. What has not changed is left
// alone, and so keeps its typed text, its focus, its selection and its chart.
function update(shown, before, latest) {
  if (before.isEqualNode(latest)) return;
  if (!before.hasChildNodes() || !before.cloneNode().isEqualNode(latest.cloneNode())) {
    return shown.replaceWith(latest.cloneNode(true));
  }
  const [own, old] = [[...shown.childNodes], [...before.childNodes]];
  const named = new Set([...latest.children].map((child) => child.id));
  let next = 0;
  for (const wanted of latest.childNodes) {
    let found = old.findIndex((each, index) => index >= next && keyOf(each) === keyOf(wanted));
    // A part with an id goes only if the new page lacks it.
    if (!wanted.id && old.slice(next, found).some((each) => each.id && named.has(each.id))) found = -1;
    if (found < 0) {
      shown.insertBefore(wanted.cloneNode(true), own[next] ?? null);
      continue;
    }
    while (next < found) own[next++].remove();
    update(own[next++], old[found], wanted);
  }
  own.slice(next).forEach((each) => each.remove());
}

// Until the server sends the page without `data-live`, as it does once a run has ended.
async function follow(main) {
  let before = main.cloneNode(true);
  while (before.hasAttribute("data-live")) {
    await new Promise((resume) => setTimeout(resume, LIVE_MILLISECONDS));
    if (document.hidden) continue;
    const text = await fetch(location.href).then((answer) => answer.ok && answer.text()).catch(() => null);
    if (!text) continue;
    const latest = new DOMParser().parseFromString(text, "text/html").querySelector("main");
    before.toggleAttribute("data-live", latest.hasAttribute("data-live"));
    update(main, before, latest);
    before = latest;
    drawCharts();
  }
}

// The click has selected the whole command. This way of copying also works over plain HTTP.
document.addEventListener("click", ({ target }) => {
  if (!target.matches(".command")) return;
  getSelection().selectAllChildren(target);
  target.classList.toggle("copied", document.execCommand("copy"));
  setTimeout(() => target.classList.remove("copied"), LIVE_MILLISECONDS);
});

follow(document.querySelector("main"));
drawCharts();

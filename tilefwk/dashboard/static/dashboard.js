// Pages come complete from the server. This draws their charts and keeps a live page fresh.

const LIVE_MILLISECONDS = 2000;
const PATIENCE_MILLISECONDS = 15000;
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

// Brings `shown` to `latest`, and returns the node that then stands for it. What has not changed
// is left alone, and so keeps its typed text, its focus, its selection and its chart.
function update(shown, latest) {
  if (shown.isEqualNode(latest)) return shown;
  if (!(shown instanceof Element)) return latest;
  if (shown.dataset.figure) return shown.dataset.figure === latest.dataset.figure ? shown : latest;
  // An open miss stays the kernel that was opened, though a later shape may take over its row.
  if (shown.matches("tr:has(details[open])")) return shown;
  for (const name of shown.getAttributeNames()) {
    if (name !== "open" && !latest.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of latest.attributes) shown.setAttribute(name, value);
  const unused = [...shown.childNodes];
  const wanted = [...latest.childNodes].map((child) => {
    const found = unused.findIndex((each) => keyOf(each) === keyOf(child));
    return found < 0 ? child : update(unused.splice(found, 1)[0], child);
  });
  // Text is cheap to put back, whereas an element that is moved loses its focus.
  for (const each of [...shown.childNodes]) if (!wanted.includes(each)) each.remove();
  wanted.forEach((child, index) => {
    while (shown.childNodes[index] instanceof Text && shown.childNodes[index] !== child) {
      shown.childNodes[index].remove();
    }
    if (shown.childNodes[index] !== child) shown.insertBefore(child, shown.childNodes[index] ?? null);
  });
  return shown;
}

async function latestPage() {
  const answer = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) });
  const page = new DOMParser().parseFromString(await answer.text(), "text/html");
  if (!answer.ok) throw page.querySelector("h1")?.textContent ?? `Error ${answer.status}`;
  return page.querySelector("main");
}

// Renews the page until the server sends it without `data-live`, as it does once a run has ended.
async function follow(main) {
  const notice = document.querySelector("#outdated");
  let updatedAt = new Date();
  while (main.hasAttribute("data-live")) {
    await new Promise((resume) => setTimeout(resume, LIVE_MILLISECONDS));
    if (document.hidden) continue;
    try {
      update(main, await latestPage());
      updatedAt = new Date();
      notice.hidden = true;
      drawCharts();
    } catch (error) {
      const reason = typeof error === "string" ? error : "The dashboard does not answer";
      notice.textContent = `${reason}. This page was last updated at ${updatedAt.toLocaleString()}.`;
      notice.hidden = false;
    }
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

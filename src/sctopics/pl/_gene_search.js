// plotly runs this script after drawing, and substitutes the plot's element id for the placeholder.
const plot = document.getElementById("{plot_id}");
const searchInput = Object.assign(document.createElement("input"), {
  type: "search",
  placeholder: "Find genes, separated by commas",
  ariaLabel: "Find genes",
  size: 34,
});
const statusOutput = Object.assign(document.createElement("output"), { style: "margin-left: 1em" });
const toolbar = Object.assign(document.createElement("div"), { style: "font: 14px sans-serif" });
toolbar.append(searchInput, statusOutput);
plot.before(toolbar);

// Names are stored escaped, because plotly parses some HTML tags in its text.
const normalizeName = (text) =>
  text.replace(/&#(\d+);/g, (_, code) => String.fromCodePoint(code)).toLowerCase();
// plot.data holds the coordinates in base64, and plot._fullData holds them decoded.
const genes = plot.data.flatMap((trace, traceIndex) =>
  (trace.text ?? []).map((text, i) => ({
    text,
    names: [normalizeName(text), normalizeName(trace.hovertext[i])],
    x: plot._fullData[traceIndex].x[i],
    y: plot._fullData[traceIndex].y[i],
  })),
);

const MAX_ANNOTATIONS = 20;
const LINE_PIXELS = 19;

function findGenes(query) {
  const exact = genes.filter((gene) => gene.names.includes(query));
  return exact.length ? exact : genes.filter((gene) => gene.names.some((n) => n.includes(query)));
}

// Assign each annotation a separate line, from top to bottom, so that none overlap.
function createAnnotations(marked) {
  const axis = plot._fullLayout.yaxis;
  let line = -Infinity;
  return marked.map(({ text, x, y }, i) => {
    const lowest = axis._length - LINE_PIXELS * (marked.length - i);
    line = Math.min(Math.max(axis.d2p(y) - LINE_PIXELS, line + LINE_PIXELS), lowest);
    return { text, x, y, ax: -35, ay: line - axis.d2p(y), arrowwidth: 1, bgcolor: "white" };
  });
}

searchInput.addEventListener("input", () => {
  const input = searchInput.value.trim().toLowerCase();
  const queries = input.split(",").map((query) => query.trim()).filter(Boolean);
  const literalMatches = input ? findGenes(input) : [];
  const matches = literalMatches.length ? literalMatches : [...new Set(queries.flatMap(findGenes))];
  const marked = matches.sort((a, b) => b.y - a.y).slice(0, MAX_ANNOTATIONS);
  const suffix = matches.length > marked.length ? `, the highest ${marked.length} marked` : "";
  statusOutput.textContent = queries.length ? `${matches.length} found${suffix}` : "";
  Plotly.relayout(plot, { annotations: createAnnotations(marked) });
});

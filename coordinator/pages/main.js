// A report has its run in the page. The dashboard has none, and asks.

const embedded = JSON.parse(document.getElementById("run").textContent);
if (embedded) {
  document.title = `${embedded.model} · Quarry`;
  runView(document.body.appendChild(h("main")), false)(embedded);
} else {
  startDashboard();
}

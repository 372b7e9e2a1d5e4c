// The coordinator's runs, workers and watches beside one run, kept fresh. See dashboard.cc.

const POLL_MS = 1500;

async function ask(path) {
  // A URL that was typed with a password in it cannot be the base of a request.
  const url = new URL(path, location.origin + location.pathname);
  const reply = await fetch(url, { signal: AbortSignal.timeout(20000) });
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

function runList({ runs, chosen }) {
  if (runs.length === 0) return hint("None yet. `quarry submit` starts one.");
  return runs.map(({ run, model, state, total, remaining, seconds_left: left }) =>
    h("a.item", { href: `#${run}`, "aria-current": run === chosen },
      h("b", { title: model }, withoutCommit(model).split("/").findLast(Boolean)),
      h("span.facts", badge(state), h("span.hint", run)),
      state === "running" && bar(1 - remaining / total),
      left !== undefined && h("span.hint", `about ${duration(left)} left`)));
}

function workerList({ workers }) {
  if (workers.length === 0) return hint("None is connected.");
  return workers.map(({ name, memory, gpu, aside, job }) =>
    h("div.item", h("b", name),
      h("span.hint", `${gpu ? "GPU" : "CPU"}${memory ? `, ${bytes(memory)}` : ""}: `,
        aside ? "set aside" : job || "idle")));
}

function watchList(watches) {
  const row = ([model, outcome, details]) =>
    h("div.item", h("span.facts", h("b", model), badge(outcome)), h("span.hint", details));
  const night = ({ headline, rows }, i) =>
    h("details", i === 0 ? { open: "" } : {}, h("summary", headline), rows.map(row));
  return watches.map(({ name, next_pass: next, nights }) => [
    h("h3", name),
    hint(`Next pass: ${new Date(1000 * next).toLocaleString()}`),
    nights.map(night),
  ]);
}

function startDashboard() {
  const [aside, main, notice] = [h("aside"), h("main"), h("p.error", { id: "notice", hidden: "" })];
  document.body.append(notice, h("div.dashboard", aside, main));
  const runs = new Section(aside, "runs", "Runs");
  const workers = new Section(aside, "workers", "Workers");
  const watches = new Section(aside, "watches", "Watches");
  const draw = runView(main, true);
  let shown = {};

  async function refresh() {
    const overview = await ask("overview");
    // Unless the reader chooses, it stays with the run that it began with.
    const chosen = location.hash.slice(1) || shown.run ||
                   (overview.runs.find((run) => run.state === "running") ?? overview.runs[0])?.run;
    runs.show({ runs: overview.runs, chosen }, runList);
    overview.workers.sort((a, b) => a.name.localeCompare(b.name));
    workers.show({ workers: overview.workers }, workerList);
    watches.show(overview.watches, watchList);
    const log = chosen === shown.run ? shown.log : [];
    const lines = overview.runs.find(({ run }) => run === chosen)?.log_lines;
    if (!chosen || (shown.state !== "running" && log.length === lines)) return;
    shown = await ask(`run?id=${encodeURIComponent(chosen)}&log_lines=${log.length}`);
    shown.log = log.concat(shown.log);
    draw(shown);
  }

  (async () => {
    for (;;) {
      const hash = location.hash;
      try {
        if (!document.hidden) await refresh();
        notice.hidden = true;
      } catch (error) {
        notice.textContent = `This page is not up to date: ${
          error.message === "Failed to fetch" ? "the coordinator does not answer." : error.message}`;
        notice.hidden = false;
      }
      if (hash !== location.hash) continue;
      await new Promise((wake) => {
        window.onhashchange = wake;
        setTimeout(wake, POLL_MS);
      });
    }
  })();
}

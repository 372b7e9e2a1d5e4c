// Draws one run, for the report and the dashboard alike. RunData in page.cc makes its data.

const UNIT = String.raw`(block \d+|the MTP block|the MTP head|the head)(?:'s \w+)?`;
const LABEL = new RegExp(String.raw`^(\w+) ${UNIT}(?: to ${UNIT})? of ([^,]+)`);
const STARVED = /^these experts saw few tokens.*?: (.*)/;

// The jobs whose labels say which blocks they have, such as "tune block 3 of gptq, part 1/2". The
// MTP block and the head follow the last block.
function placeJobs(plan) {
  const matches = plan.map((job) => LABEL.exec(job.label));
  const units = distinct(matches.flatMap((match) => match?.slice(2, 4) ?? []).filter(Boolean));
  const name = (unit) => (unit.includes("MTP") ? "MTP" : unit.split(" ")[1]);
  const count = 1 + largest([-1, ...units.map((unit) => Number(name(unit))).filter(isFinite)]);
  const blocks = [...Array(count).keys()].map(String);
  blocks.push(...["MTP", "head"].filter((own) => units.some((unit) => name(unit) === own)));
  const placed = plan.flatMap((job, i) => {
    if (!matches[i]) return [];
    const [, verb, first, last, subject] = matches[i];
    const index = (unit) => blocks.indexOf(name(unit));
    return { ...job, verb, subject, block: index(first), last: index(last ?? first) };
  });
  return { blocks, placed, others: plan.filter((_, i) => !matches[i]) };
}

// The job's metrics under a prefix, as [the rest of the name, value].
function metrics(job, prefix) {
  return Object.entries(job.metrics ?? {})
    .filter(([name, value]) => name.startsWith(prefix) && value !== null)
    .map(([name, value]) => [name.slice(prefix.length), value]);
}

// A row for each name and a column for each block. `cell` makes a <td>, or nothing.
function blockTable(blocks, names, cell) {
  const every = blocks.length > 24 ? 4 : 1;
  const head = (block, i) => h("th", h("span", (i % every === 0 || isNaN(block)) && block));
  const row = (name) => h("tr", h("th", name), blocks.map((_, i) => cell(name, i) ?? h("td")));
  return h("div.scroll", h("table.blocks", h("tr", h("th"), blocks.map(head)), names.map(row)));
}

function heading({ model, run, state, jobs, seconds_left: left, error }) {
  const done = jobs.total - (jobs.remaining ?? 0);
  return [
    h("h1", { title: model }, withoutCommit(model)),
    h("p.facts", badge(state), h("span", `run ${run}`),
      h("span", state === "done" ? `${jobs.executed} of ${jobs.total} jobs executed, the rest cached`
                                 : `${done} of ${jobs.total} jobs done`),
      left !== undefined && h("b", `about ${duration(left)} left`)),
    state === "running" && bar(done / jobs.total),
    error && h("p.error", error),
  ];
}

function scores({ outputs, source }) {
  const measures = distinct(outputs.flatMap((output) => output.lines.map(([name]) => name)));
  const row = (measure) => {
    const lines = outputs.map((output) => output.lines.find(([name]) => name === measure));
    const sources = distinct(lines.map((line) => line?.[2]).filter(Boolean));
    return [measure, sources.join(" / "), ...lines.map((line) => line?.[1])];
  };
  const size = ["Size", source > 0 && bytes(source), ...outputs.map((own) => bytes(own.bytes))];
  return [
    table(["", "Source", ...outputs.map((own) => own.name)], [size, ...measures.map(row)]),
    hint(measures.length ? "± is one standard error." : "This run scored nothing."),
    outputs.map(({ name, failed_gates: gates = [], published }) => [
      gates.map((gate) => h("p.error", `${name} failed its gate: ${gate}`)),
      published && h("p", `${name} is published at ${published}`),
    ]),
  ];
}

function sizeChart(run, colourOf) {
  const scored = run.outputs.filter((output) => typeof output.eval?.kl === "number");
  const all = scored.map(({ name, bytes, eval: { kl } }) => [name, bytes, kl, colourOf(name)]);
  if (all.length && run.source_bytes) all.push(["Source", run.source_bytes, 0, GREY]);
  const [scale, unit] = all.some(([, size]) => size > 2e9) ? [1e9, "GB"] : [1e6, "MB"];
  return {
    x: `Size, ${unit}`,
    y: "KL to the source",
    points: all.map(([name, size, kl, colour]) => (
      { x: size / scale, y: kl, colour, name, value: `${figure(kl)} at ${bytes(size)}` })),
    key: all.map(([name, , , colour]) => [name, colour]),
  };
}

function blockChart(placed, colourOf) {
  const measured = placed.filter((job) => typeof job.metrics?.block_error === "number");
  const point = ({ block, label, subject, metrics: { block_error: error } }) => (
    { x: block, y: 100 * error, colour: colourOf(subject), name: label, value: percent(error) });
  const groups = [...Map.groupBy(measured, (job) => job.subject)];
  return {
    x: "Block",
    y: "Error, %",
    points: measured.map(point),
    lines: groups.map(([, jobs]) => through(jobs.map(point))),
    key: groups.map(([subject]) => [subject, colourOf(subject)]),
  };
}

function through(points) {
  return { x: points.map(({ x }) => x), y: points.map(({ y }) => y), colour: points[0].colour };
}

function lossChart(placed, blocks, colourOf) {
  const jobs = placed.filter((job) => metrics(job, "loss/").length > 0);
  const subjects = distinct(jobs.map((job) => job.subject));
  const depth = (block) => shade(block / Math.max(1, blocks.length - 1));
  const curves = jobs.map((job) => {
    const losses = metrics(job, "loss/").sort(([a], [b]) => a - b);
    return losses.map(([step, loss]) => ({
      x: Number(step),
      y: loss / (losses[0][1] || 1),
      colour: subjects.length > 1 ? colourOf(job.subject) : depth(job.block),
      name: job.label,
      value: `${loss.toExponential(2)} at step ${step}`,
    }));
  });
  const ends = distinct([jobs[0], jobs.at(-1)].filter(Boolean).map((job) => job.block));
  return {
    x: "Step",
    y: "Loss, as a share of the first",
    points: curves.flat(),
    lines: curves.map(through),
    key: subjects.length > 1 ? subjects.map((subject) => [subject, colourOf(subject)])
                             : ends.map((block) => [`block ${blocks[block]}`, depth(block)]),
  };
}

function layerErrors(placed) {
  return placed.flatMap((job) => metrics(job, "weight_error/").map(([name, error]) => (
    { subject: job.subject, block: job.block, layer: name.replace(/^.*?layers\.\d+\./, ""), error })));
}

function layerMaps(errors, blocks) {
  return [...Map.groupBy(errors, (own) => own.subject)].map(([subject, all]) => {
    const cells = Map.groupBy(all, (own) => `${own.layer} ${own.block}`);
    const most = largest(all.map((own) => own.error));
    const least = -largest(all.map((own) => -own.error));
    const heat = (error) => {
      const share = most > least ? (error - least) / (most - least) : 0.5;
      return `color-mix(in srgb, var(--heat) ${Math.round(12 + 88 * share)}%, transparent)`;
    };
    const cell = (layer, block) => {
      const error = mean(cells.get(`${layer} ${block}`)?.map((own) => own.error) ?? []);
      if (isNaN(error)) return null;
      const title = `${layer}, block ${blocks[block]}: ${percent(error)}`;
      return h("td", { title, style: `background: ${heat(error)}` });
    };
    return [
      h("h3", subject),
      blockTable(blocks, distinct(all.map((own) => own.layer)), cell),
      legend([least, most].map((error) => [percent(error), heat(error)])),
    ];
  });
}

// The scheme that each output's target gave to each part of each block.
function budgetMaps(outputs, placed) {
  const schemes = distinct(outputs.flatMap((own) => own.budget.schemes));
  return outputs.map(({ name, budget: { target, bits, choices } }) => {
    const blocks = distinct([...placed, ...choices.filter((own) => own.part === "head").map(() => "head")]);
    const tint = (scheme) => colour(schemes.indexOf(scheme));
    const column = ({ part, block }) => part === "head" ? blocks.indexOf("head") : block;
    const cells = new Map(choices.map((own) => [`${own.part} ${column(own)}`, own]));
    const cell = (part, block) => {
      const { layers, scheme, expected_kl: kl } = cells.get(`${part} ${block}`) ?? {};
      if (!scheme) return null;
      const title = `${layers}: ${scheme}${kl ? `, expected to add ${figure(kl[scheme])} to KL` : ""}`;
      return h("td", { title, style: `background: ${tint(scheme)}` });
    };
    const weights = (some) => some.reduce((sum, own) => sum + own.weights, 0);
    const share = ([scheme, own]) => [`${scheme}, ${percent(weights(own) / weights(choices))}`, tint(scheme)];
    const wanted = target.size ? bytes(target.size) : `${target.bits} bits`;
    return [
      h("h3", name, " ", h("span.hint", `${bits.toFixed(3)} bits, for a target of ${wanted}`)),
      blockTable(blocks, distinct(choices.map((own) => own.part)), cell),
      legend([...Map.groupBy(choices, (own) => own.scheme)]
        .sort(([a], [b]) => schemes.indexOf(a) - schemes.indexOf(b)).map(share)),
    ];
  });
}

// As [the layer, its experts with their tokens].
function starvedExperts(notes) {
  const text = notes.map((note) => STARVED.exec(note)?.[1] ?? "").join();
  const experts = [...text.matchAll(/([^\s,]+)\.([^\s.]+) \((\d+)\)/g)];
  return [...Map.groupBy(experts, ([, layer]) => layer)]
    .sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }))
    .map(([layer, own]) => [layer, distinct(own.map(([, , n, tokens]) => `${n} (${tokens})`)).join(", ")]);
}

function timeline({ spans, plan }) {
  const first = -largest(spans.map((span) => -span.start));
  const length = largest(spans.map((span) => span.start + span.seconds)) - first;
  const [scale, unit] = length > 3 * 3600 ? [3600, "Hours"] : length > 300 ? [60, "Minutes"]
                                                                           : [1, "Seconds"];
  const lanes = new Map();
  for (const worker of distinct(spans.map((span) => span.worker))) {
    const short = worker.length > 18 ? `${worker.slice(0, 8)}…${worker.slice(-8)}` : worker;
    lanes.set(worker, [...lanes.values()].includes(short) ? `${short} (${lanes.size})` : short);
  }
  // Colours go by the plan, so that they stay as the run goes on. Stages that have few jobs share one.
  const planned = new Set(plan.map((job) => job.stage));
  const jobs = [...plan, ...spans.filter((span) => !planned.has(span.stage))];
  const stages = [...Map.groupBy(jobs, (job) => job.stage)]
    .sort(([a, own], [b, other]) => (b === "tune") - (a === "tune") || other.length - own.length)
    .slice(0, PALETTE.length).map(([stage]) => stage);
  const kind = ({ stage, end }) => end === "failed" ? ["failed", RED]
    : stages.includes(stage) ? [stage, colour(stages.indexOf(stage))] : ["other", GREY];
  return {
    x: `${unit} from the first job`,
    lanes: [...lanes.values()],
    bars: spans.map((span) => ({
      y: lanes.get(span.worker),
      x: (span.start - first) / scale,
      end: (span.start + span.seconds - first) / scale,
      colour: kind(span)[1],
      name: span.label,
      value: `${span.end}, ${duration(span.seconds)} on ${span.worker}`,
    })),
    key: [...new Map(spans.map(kind))],
  };
}

// Each job that an attempt has failed, with its lines of the log. Those that are not done come first.
function failures({ spans, parked = [], log = [] }) {
  const done = new Set(spans.filter((span) => span.end === "done").map((span) => span.label));
  const errors = new Map(parked.map(({ job, history }) => [job, history]));
  const failed = spans.filter((span) => span.end === "failed");
  for (const [job, own] of Map.groupBy(failed, (span) => span.label)) {
    errors.set(job, own.map((span) => `on ${span.worker}: ${span.failure}`));
  }
  const state = (job) => parked.some((own) => own.job === job) ? "parked"
                                                               : done.has(job) ? "done" : "failed";
  return [...errors].sort(([a], [b]) => done.has(a) - done.has(b)).slice(0, 20).map(([job, all]) => ({
    job,
    state: state(job),
    attempts: all.length,
    errors: distinct(all).slice(-5),
    log: log.filter((line) => line.startsWith(`${job}: `, line.indexOf(" ") + 1)).slice(-30),
  }));
}

function failureList(jobs) {
  return jobs.map(({ job, state, attempts, errors, log }) => [
    h("h3", job, " ", badge(state), " ", h("span.hint", `failed attempts: ${attempts}`)),
    errors.map((error) => h("p.error", error)),
    log.length > 0 && h("pre", log.join("\n")),
  ]);
}

// A cell may stand for several jobs, and is filled as far as they are done.
function jobGrid({ blocks, placed, others, failed }) {
  const summary = (jobs) => {
    const done = jobs.filter((job) => job.state === "done").length;
    const has = (state) => jobs.some((job) => job.state === state);
    const broken = jobs.some((job) => job.state === "waiting" && failed.includes(job.label));
    const state = has("parked") || broken ? "failed" : ["running", "waiting", "done"].find(has);
    return { done, state, style: `--done: ${(100 * done) / jobs.length}%` };
  };
  const byVerb = [...Map.groupBy(placed, (job) => job.verb).values()].flat();
  const rows = Map.groupBy(byVerb, (job) => `${job.verb} ${job.subject}`);
  const cell = (row, block) => {
    const jobs = rows.get(row).filter((job) => job.block <= block && block <= job.last);
    if (jobs.length === 0) return null;
    const { done, state, style } = summary(jobs);
    const title = `${row}, block ${blocks[block]}: ${state}, ${done} of ${jobs.length} jobs done`;
    return h("td", { title, style, "data-state": state });
  };
  const chip = ([stage, jobs]) => {
    const { done, state } = summary(jobs);
    return h("span.badge", { "data-state": state }, `${stage} ${done}/${jobs.length}`);
  };
  const key = (state) => h("span", h("i", { "data-state": state }), state);
  return [
    blockTable(blocks, [...rows.keys()], cell),
    h("p.facts", [...Map.groupBy(others, (job) => job.stage)].map(chip)),
    h("p.legend", ["done", "running", "waiting", "failed"].map(key)),
  ];
}

function runningJobs({ running, waiting }) {
  const row = ({ job, worker, fraction, loss }) => [job, worker, bar(fraction), loss?.toExponential(2)];
  return [
    running.length > 0 && table(["Job", "Worker", "Progress", "Loss"], running.map(row)),
    waiting.map(hint),
  ];
}

// Returns the function that draws a run there, again and again. `live` adds the dashboard's parts.
function runView(parent, live) {
  const section = (...words) => new Section(parent, ...words);
  const chart = (...words) => new ChartSection(parent, ...words);
  const parts = {
    heading: section("heading", ""),
    grid: section("grid", "Blocks by stage"),
    running: section("running", "Now"),
    scores: section("scores", "Scores"),
    failures: section("failures", "Failed attempts"),
    size: chart("size", "Size against quality", {
      half: true, dot: 12, thing: "Output", measure: "KL",
      about: "Lower and further left is better.",
    }),
    blocks: chart("blocks", "Error by block", {
      half: true, whole: true, fromZero: true, thing: "Job", measure: "Error",
      about: "How far each block's output is from the source's.",
    }),
    losses: chart("losses", "Loss curves", {
      half: true, dot: 3, whole: true, log: true, thing: "Job", measure: "Loss",
      about: "One for each block that took gradient steps.",
    }),
    layers: section("layers", "Error by layer", {
      half: true, about: "How far the weights are from the source's, block by block.",
    }),
    budget: section("budget", "Schemes by layer", {
      about: "What the target chose, with each scheme's share of those weights.",
    }),
    experts: section("experts", "Starved experts", {
      about: "They saw few tokens, so their rounding rests mostly on their weights.",
    }),
    timeline: chart("timeline", "Jobs by worker", {
      lanes: true, thing: "Job", measure: "Attempt", about: "Drag to zoom, and double-click to go back.",
    }),
    notes: section("notes", "Notes"),
    log: section("log", "End of the log"),
  };
  return (run) => {
    const { blocks, placed, others } = placeJobs(run.plan);
    const tuned = placed.filter((job) => job.verb === "tune").map((job) => job.subject);
    const names = distinct([...tuned, ...run.outputs.map((output) => output.name)]);
    const colourOf = (name) => colour(Math.max(0, names.indexOf(name)));
    const { outputs, running = [], waiting = [] } = run;
    const failed = failures(run);
    const ended = run.state === "done";

    parts.heading.show({ ...run, plan: 0, spans: 0, log: 0, running: 0 }, heading);
    if (live) {
      const broken = failed.filter((job) => job.state !== "done").map(({ job }) => job);
      parts.grid.show(run.plan.length ? { blocks, placed, others, failed: broken } : [], jobGrid);
      parts.running.show(running.length + waiting.length ? { running, waiting } : [], runningJobs);
      parts.log.show(run.log.slice(-25), (lines) => h("pre", lines.join("\n")));
    }
    parts.scores.show(outputs.length ? { outputs, source: run.source_bytes } : [], scores);
    parts.failures.show(failed, failureList);
    parts.size.draw(sizeChart(run, colourOf));
    parts.blocks.draw({
      ...blockChart(placed, colourOf),
      instead: ended && "None was measured: the method reads no text, or an earlier version tuned.",
    });
    parts.losses.draw(lossChart(placed, blocks, colourOf));
    parts.layers.show(layerErrors(placed), (errors) => layerMaps(errors, blocks));
    parts.budget.show(outputs.filter((own) => own.budget), (own) => budgetMaps(own, blocks));
    parts.experts.show(starvedExperts(run.notes), (rows) => table(["Layer", "Expert (tokens)"], rows));
    parts.timeline.draw({ ...timeline(run), instead: ended && "This run recorded no job." });
    const notes = run.notes.filter((note) => !STARVED.test(note));
    parts.notes.show(notes, () => h("ul", notes.map((note) => h("li", note))));
  };
}

// Draws /stats every two seconds. Strings from the daemon only ever become text nodes and attribute values.
"use strict";

const REFRESH_MS = 2000;
const LANES = new Map([
  ["wait", "Reads waiting"],
  ["demand", "On demand"],
  ["profile", "Profile"],
  ["readahead", "Read-ahead"],
  ["guess", "Guessed"],
  ["warm", "Warm"],
  ["fill", "Fill"],
]);

const SOURCES = [
  ["cached", "already here"],
  ["prefetched", "prefetched in time"],
  ["waited", "waited for"],
];
const STARTS_SHOWN = 5;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function size(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), units.length - 1);
  return `${+(bytes / 1000 ** power).toFixed(1)} ${units[power]}`;
}

const count = (number) => number.toLocaleString("en");
const seconds = (time) => `${+time.toFixed(2)} s`;
// Rounded down, so that 100% means all.
const percent = (part, whole) => `${Math.floor((part * 1000) / whole) / 10}%`;
const note = (text) => element("p", "note", text);

function meter(share) {
  const filled = element("div", "");
  filled.style.width = `${share * 100}%`;
  return element("div", "meter", filled);
}

const total = (used) => used.cached + used.prefetched + used.waited;
const share = (used, source) => (total(used) ? percent(used[source], total(used)) : "–");
const shares = (used) =>
  `Used ${size(total(used))}: ${SOURCES.map(([source, words]) => `${share(used, source)} ${words}`).join(", ")}.`;

function usedCards(used) {
  return SOURCES.map(([source, words]) =>
    element(
      "section",
      "card",
      element("h3", "", words),
      element("p", "share", share(used, source)),
      meter(used[source] / (total(used) || 1)),
      note(`${size(used[source])} of ${size(total(used))}`),
    ),
  );
}

function startCard(start) {
  const list = (title, lines) =>
    lines.length ? [element("div", "", element("dt", "", title), ...lines.map((line) => element("dd", "", line)))] : [];
  const part = (title, { bytes, files, paths }) => list(`${title} ${size(bytes)} of ${count(files)} files`, paths);
  const waits = start.waits.map((wait) => `${seconds(wait.seconds)} ${wait.path}`);
  return element(
    "section",
    "card",
    element("h3", "", start.image),
    note(`${new Date(start.started * 1000).toLocaleString()}, profile: ${start.plans.join(" and ") || "none"}`),
    element(
      "p",
      "",
      `${seconds(start.seconds)} to its last new read: ${seconds(start.mount_seconds)} to mount, `,
      `${seconds(start.waited_seconds)} waiting for the network. `,
      start.fetched ? `Downloaded ${size(start.fetched)} at ${size(start.link_rate)}/s.` : "",
    ),
    element("p", "", shares(start.used)),
    element(
      "dl",
      "",
      ...list(`Waited for ${count(start.files_waited_for)} files`, waits),
      ...part("The profile missed", start.missed),
      ...part("The profile fetched in vain", start.unused),
    ),
    element("p", "advice", `Next: ${start.advice}`),
  );
}

function tierCard([name, tier]) {
  const asked = tier.hits + tier.misses;
  const verb = name === "memory" || name === "disk" ? "served" : "downloaded";
  return element(
    "section",
    "card",
    element("h3", "", name),
    element("p", "rate", asked ? percent(tier.hits, asked) : "–"),
    meter(tier.hit_rate),
    note(`${count(tier.hits)} hits, ${count(tier.misses)} misses`),
    note(`${size(tier.bytes)} ${verb}`),
  );
}

function nodeFacts(stats) {
  const usage = ({ used, limit }) => `${size(used)} of ${size(limit)}`;
  const some = (counts) =>
    Object.entries(counts)
      .filter(([, number]) => number)
      .map(([kind, number]) => `${count(number)} ${kind.replaceAll("_", " ")}`)
      .join(", ");
  const { prefetch } = stats;
  return [
    ["Disk cache", `${usage(stats.cache)}, ${count(stats.evictions)} evictions`],
    ["Memory cache", usage(stats.memory)],
    ["Reads", `${count(stats.fuse_reads)} through FUSE, ${count(stats.native_opens)} native opens`],
    ["Waited for the network", `${seconds(stats.waited_seconds)}, ${count(stats.waiting)} reads now`],
    ["Store requests", `${count(stats.store_requests)}, ${count(stats.retries)} retries`],
    ["Prefetched", `${size(prefetch.bytes)}: ${size(prefetch.used)} used, ${size(prefetch.wasted)} wasted`],
    ["Layers pulled by containerd", some(stats.snapshotter) || "none"],
    ["Errors", some(stats.errors) || "none", some(stats.errors) && "alarm"],
  ].map(([term, text, style = ""]) => element("div", "", element("dt", "", term), element("dd", style, text)));
}

function timeline({ intervals, moments }) {
  const last = Math.max(0.01, ...intervals.map(({ end }) => end), ...moments.map(({ at }) => at));
  const decade = 10 ** Math.floor(Math.log10(last / 5));
  const step = [1, 2, 5, 10].find((factor) => factor * decade * 5 >= last) * decade;
  const steps = Math.ceil(last / step);
  const along = (time) => `${(time / (steps * step)) * 100}%`;
  const mark = (className, time, title, ...text) => {
    const made = Object.assign(element("div", className, ...text), { title });
    made.style.left = along(time);
    return made;
  };
  const span = ({ start, end, what, bytes }) => {
    const made = mark("span", start, `${seconds(start)} to ${seconds(end)}${bytes ? `, ${size(bytes)}` : ""}`);
    made.style.width = along(end - start);
    made.dataset.what = what;
    return made;
  };

  const rows = moments.map(({ at, what }) => [what, element("div", "lane", mark("moment", at, seconds(at)))]);
  for (const lane of new Set([...LANES.keys(), ...intervals.map(({ what }) => what)])) {
    const spans = intervals.filter(({ what }) => what === lane).map(span);
    if (spans.length) rows.push([LANES.get(lane) ?? lane, element("div", "lane", ...spans)]);
  }
  const ticks = Array.from({ length: steps + 1 }, (_, n) => mark("", n * step, "", `${+(n * step).toFixed(3)} s`));
  rows.push(["", element("div", "lane axis", ...ticks)]);
  return element("div", "timeline", ...rows.flatMap(([label, lane]) => [note(label), lane]));
}

function imageCard(image) {
  const [part, whole] = image.size ? [image.resident, image.size] : [1, 1];
  const mounts = image.mounts.map(({ target, mode, writable }) => `${target} (${mode}${writable ? ", writable" : ""})`);
  const more = mounts.length > 3 ? ` and ${mounts.length - 3} more` : "";
  return element(
    "section",
    "card",
    element("h3", "", image.name),
    note(`${image.digest} in ${image.store}${image.pinned ? ", pinned" : ""}`),
    note(`Since ${new Date(image.started * 1000).toLocaleString()}, at ${mounts.slice(0, 3).join(", ")}${more}`),
    element("p", "", shares(image.used)),
    meter(part / whole),
    element(
      "p",
      "resident",
      `${percent(part, whole)} on this node: ${size(image.resident)} of ${size(image.size)}. `,
      `Downloaded ${size(image.fetched)}; reads waited ${seconds(image.waited_seconds)}.`,
    ),
    timeline(image),
  );
}

// What has not changed is left in place, so that a selection or a tooltip outlasts a refresh.
function show(id, children) {
  const parent = document.getElementById(id);
  children.forEach((child, n) => {
    const old = parent.childNodes[n];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function draw(stats) {
  const { version, started, restarts } = stats.daemon;
  const since = new Date(started * 1000).toLocaleString();
  show("daemon", [new Text(`${version}, counting since ${since}, ${count(restarts)} restarts`)]);
  show("used", usedCards(stats.used));
  show("starts", stats.starts.length ? stats.starts.slice(0, STARTS_SHOWN).map(startCard) : [note("None yet.")]);
  show("tiers", Object.entries(stats.tiers).map(tierCard));
  show("node", nodeFacts(stats));
  const images = [...stats.images].sort((a, b) => b.started - a.started);
  show("images", images.length ? images.map(imageCard) : [note("No image is mounted.")]);
}

async function refresh() {
  const problem = document.getElementById("problem");
  try {
    const response = await fetch("stats", { signal: AbortSignal.timeout(15000) });
    if (!response.ok) throw new Error(`status ${response.status}`);
    draw(await response.json());
    problem.hidden = true;
  } catch (error) {
    problem.textContent = `The daemon does not answer (${error.message}). Any figures below are old. Trying again.`;
    problem.hidden = false;
  }
  document.querySelector("main").classList.toggle("stale", !problem.hidden);
}

async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, REFRESH_MS);
}

poll();

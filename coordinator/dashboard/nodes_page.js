// Nodes and their slots, those in trouble first.

import { get, poll } from "./api.js";
import { el, update } from "./dom.js";
import { NONE, bytes, count, moment, whole } from "./format.js";
import { badge, empty, jobLink, table, tile, toneOf } from "./widgets.js";

const MOST_ROWS = 200;
const MOST_SLOTS_DRAWN = 64;

const isLost = (node) => node.state === "LOST";
const isOpen = (node) => node.state === "READY" && !node.cordoned;
const taken = (node) => (isLost(node) ? 0 : node.slots - node.free_slots);
const sum = (nodes, value) => nodes.reduce((total, node) => total + value(node), 0);

const labelsOf = (node) =>
  Object.entries(node.labels)
    .map((pair) => pair.join("="))
    .join(", ");

function slots(node) {
  const drawn = Array.from({ length: node.slots > MOST_SLOTS_DRAWN ? 0 : node.slots }, (_, slot) =>
    el(slot < taken(node) ? "span.taken" : "span"),
  );
  return [
    el(`div.slots.${isOpen(node) ? "busy" : toneOf(node.cordoned ? "" : node.state)}`, drawn),
    el("span.small.muted", `${taken(node)} of ${node.slots} in use`),
  ];
}

function summary(nodes) {
  const live = nodes.filter((node) => !isLost(node));
  return [
    tile("Nodes", whole(live.length), `${nodes.length - live.length} lost`),
    tile("Slots in use", whole(sum(live, taken)), `of ${whole(sum(live, (node) => node.slots))}`),
    tile("Free slots", whole(sum(nodes.filter(isOpen), (node) => node.free_slots)), "on nodes that take ranks"),
    tile("Snapshots", bytes(sum(live, (node) => node.snapshot_bytes)), "held in memory"),
  ];
}

export function showNodes(main, signal) {
  document.title = "Nodes · Muster";
  let nodes = null;
  let names = new Map();
  const columns = [
    ["Node", "", (node) => [el("span.name", node.name), el("div.small.muted.wraps", node.reason || node.address)]],
    ["State", "", (node) => el("div.row", badge(node.state), node.cordoned && badge("CORDONED"))],
    ["Slots", "", slots],
    [
      "Jobs",
      "wide-only",
      (node) =>
        el(
          "div.row",
          node.jobs.map((id) => jobLink({ id, name: names.get(id) })),
        ),
    ],
    [
      "Device",
      "wide-only",
      (node) => node.device.toUpperCase() + (node.gpu_memory_bytes ? `, ${bytes(node.gpu_memory_bytes)}` : ""),
    ],
    ["Labels", "wide-only.muted.wraps", (node) => labelsOf(node) || NONE],
    ["Memory", "number.wide-only", (node) => bytes(node.memory_bytes)],
    ["Snapshots", "number.wide-only", (node) => bytes(node.snapshot_bytes)],
    [
      "Last heard",
      "number.wide-only.muted",
      (node) => (node.last_heartbeat_time ? moment(node.last_heartbeat_time) : NONE),
    ],
  ];
  const filter = el("input.end", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter nodes",
    oninput: draw,
  });
  const tiles = el("dl.tiles");
  const list = el("section.card.listing");
  main.append(el("div.row", el("h1", "Nodes"), filter), tiles, list);

  function draw() {
    if (!nodes) return update(list, empty("Loading…"));
    const wanted = filter.value.toLowerCase();
    const found = nodes.filter((node) =>
      [node.name, node.state, labelsOf(node)].join(" ").toLowerCase().includes(wanted),
    );
    const rest = found.length - MOST_ROWS;
    update(tiles, summary(nodes));
    if (!nodes.length)
      update(list, empty("No nodes yet", "Start a worker on each machine.", "muster-worker --coordinator HOST:PORT"));
    else if (!found.length) update(list, empty("No node matches the filter"));
    else
      update(
        list,
        table(columns, found.slice(0, MOST_ROWS)),
        rest > 0 && empty(`And ${count(rest, "more node")}`, "Use the filter to find one."),
      );
  }

  draw();
  poll(signal, async () => {
    const [list, jobs] = await Promise.all([get("nodes"), get("jobs")]);
    nodes = list.sort((a, b) => isOpen(a) - isOpen(b));
    names = new Map(jobs.map((job) => [job.id, job.name]));
    draw();
    return 2;
  });
}

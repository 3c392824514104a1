// Where each peer sits on the map: a few on a ring, a crowd in a honeycomb.

import { CONDITIONS } from "../parts/marks.js";

export const [WIDTH, HEIGHT] = [640, 380];

const RING_UP_TO = 14;
const TURN = 2 * Math.PI;
const START = -Math.PI;
export const RING = { x: 240, y: 138 };
const COMB = { x: 294, y: 166, hole: 0.36, gap: 8, rim: 17 };

const byId = (one, other) => (one.id < other.id ? -1 : 1);
const rank = (peer) => CONDITIONS.of(peer.condition).rank;
const at = (angle, { x, y }) => ({ x: x * Math.cos(angle), y: y * Math.sin(angle) });

/** Seats of `{ peer, x, y, room }`, with the origin in the middle. `room` is the largest radius that fits. */
export function seating(peers) {
  const trainers = peers.filter((peer) => peer.role === "trainer").sort(byId);
  const workers = peers.filter((peer) => peer.role !== "trainer").sort(byId);
  const isRing = workers.length <= RING_UP_TO;
  const { flocks, strays } = gather(trainers, workers);
  const seats = isRing ? ring([...flocks.flat(), ...strays]) : honeycomb(flocks, strays);
  return { isRing, workers: seats, trainers: middle(trainers, flocks, seats, isRing) };
}

/** Gives each worker to one of the trainers that see it, and always to the same one. */
function gather(trainers, workers) {
  const flocks = new Map(trainers.map(({ id }) => [id, []]));
  const strays = [];
  for (const worker of workers) {
    const homes = worker.seen_by.filter((id) => flocks.has(id)).sort();
    const hash = [...worker.id].reduce((sum, each) => sum + each.codePointAt(0), 0);
    (flocks.get(homes[hash % homes.length]) ?? strays).push(worker);
  }
  return { flocks: [...flocks.values()], strays };
}

function ring(workers) {
  const offset = workers.length > 2 ? 0.5 : 0;
  return workers.map((peer, place) => ({
    peer,
    room: 16,
    ...at(START + (TURN * (place + offset)) / workers.length, RING),
  }));
}

/** Each flock has a sector, with its working peers innermost. Those that no trainer sees line the rim. */
function honeycomb(flocks, strays) {
  const seen = flocks.flat().length;
  const { cells, pitch } = comb(seen + strays.length);
  const inner = cells.slice(0, seen).sort((one, other) => one.angle - other.angle);
  const fill = (peers, places, shift) => {
    places.sort((one, other) => one.depth - other.depth);
    return peers
      .toSorted((one, other) => rank(one) - rank(other))
      .map((peer, place) => ({ peer, room: Math.min(16, 0.44 * pitch), ...shift(places[place]) }));
  };
  const sectors = flocks.flatMap((flock) => {
    const places = inner.splice(0, flock.length);
    if (!places.length) return [];
    const gap = flock.length < seen ? COMB.gap : 0;
    const push = at((places[0].angle + places.at(-1).angle) / 2, { x: gap, y: gap });
    return fill(flock, places, ({ x, y }) => ({ x: x + push.x, y: y + push.y }));
  });
  const outward = ({ x, y, angle }) => ({
    x: x + COMB.rim * Math.cos(angle),
    y: y + COMB.rim * Math.sin(angle),
  });
  return [...sectors, ...fill(strays, cells.slice(seen), outward)];
}

/** The coarsest honeycomb with that many cells between the hole and the rim, innermost first. */
function comb(many) {
  const area = Math.PI * COMB.x * COMB.y * (1 - COMB.hole ** 2);
  for (let pitch = Math.sqrt(area / (0.866 * many)); ; pitch *= 0.98) {
    const cells = [];
    const [columns, rows] = [Math.ceil(COMB.x / pitch), Math.ceil(COMB.y / (0.866 * pitch))];
    for (let row = -rows; row <= rows; row++) {
      for (let column = -columns; column <= columns; column++) {
        const [x, y] = [(column + (row & 1) / 2) * pitch, 0.866 * row * pitch];
        const depth = Math.hypot(x / COMB.x, y / COMB.y);
        if (depth >= COMB.hole && depth <= 1) cells.push({ x, y, depth, angle: Math.atan2(y, x) });
      }
    }
    if (cells.length >= many) return { pitch, cells: cells.sort((a, b) => a.depth - b.depth).slice(0, many) };
  }
}

/** Trainers are evenly spaced, and turned so that the one with most workers faces them. */
function middle(trainers, flocks, seats, isRing) {
  const many = trainers.length;
  const largest = flocks.reduce((most, each) => (each.length > most.length ? each : most), []);
  const centre = largest.length ? bearing(new Set(largest), seats) : START;
  const first = centre - (TURN * Math.max(0, flocks.indexOf(largest))) / many;
  const orbit = many === 1 ? { x: 0, y: 0 } : isRing ? { x: 72, y: 52 } : { x: 46, y: 28 };
  const room = many === 1 ? 24 : Math.min(isRing ? 21 : 17, 2 + (2.6 * orbit.y) / many);
  return trainers.map((peer, place) => ({ peer, room, ...at(first + (TURN * place) / many, orbit) }));
}

function bearing(flock, seats) {
  const own = seats.filter(({ peer }) => flock.has(peer));
  const sum = (axis) => own.reduce((total, seat) => total + seat[axis] / RING[axis], 0);
  return Math.atan2(sum("y"), sum("x"));
}

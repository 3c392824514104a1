// Figures as people read them. A missing one is a dash.

export const NONE = "–";

const orNone = (format) => (value) => (Number.isFinite(value) ? format(value) : NONE);
const minus = (text) => text.replace(/^-/, "−");
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export const count = orNone(whole.format);

export const number = orNone((value) => {
  const magnitude = Math.abs(value);
  if (magnitude && (magnitude < 1e-3 || magnitude >= 1e9)) return minus(value.toExponential(1));
  return minus((magnitude >= 1000 ? whole : threeDigits).format(value || 0));
});

export const score = orNone((value) => (Math.abs(value) < 100 ? minus(value.toFixed(2)) : number(value)));

export const change = orNone((value) => (value < 0 ? score(value) : `+${score(value)}`));

export const percent = orNone((share) => {
  if (share > 0 && share < 0.001) return "<0.1%";
  return `${(100 * share).toFixed(share > 0 && share < 0.0995 ? 1 : 0)}%`;
});

export const size = orNone((bytes) => {
  const units = ["B", "kB", "MB", "GB", "TB", "PB"];
  let power = 0;
  while (Math.abs(bytes) / 1000 ** power >= 999.5 && power < units.length - 1) power++;
  return `${number(bytes / 1000 ** power)} ${units[power]}`;
});

export const duration = orNone((seconds) => {
  const all = Math.max(0, Math.round(seconds));
  if (all < 60) return `${all} s`;
  if (all < 3600) return `${Math.floor(all / 60)} min ${all % 60} s`;
  if (all < 86400) return `${Math.floor(all / 3600)} h ${Math.floor((all % 3600) / 60)} min`;
  return `${count(Math.floor(all / 86400))} d ${Math.floor((all % 86400) / 3600)} h`;
});

export const timing = orNone((seconds) => {
  if (seconds >= 60) return duration(seconds);
  return `${seconds.toFixed(seconds < 1 ? 2 : 1)} s`;
});

export const ago = orNone((seconds) => (seconds < 1 ? "just now" : `${duration(seconds)} ago`));

export const plural = (many, noun) => `${count(many)} ${noun}${many === 1 ? "" : "s"}`;

/** Ids begin alike, so the end tells them apart. */
export const shortId = (id) => (id.length > 7 ? `…${id.slice(-6)}` : id);

export const words = (key) => key.charAt(0).toUpperCase() + key.slice(1).replaceAll("_", " ");

export const sum = (values) => values.reduce((total, each) => total + each, 0);

export const total = (counts) => sum(Object.values(counts));

// Formatting numbers, times and ids as text. A missing number is shown as a dash.

/** What is shown in place of a missing value. */
export const MISSING = "–";

const MINUTE = 60;
const HOUR = 60 * MINUTE;
const DAY = 24 * HOUR;

// The significant digits of a score. Beyond the most, two scores may differ only by float32's rounding.
const MIN_SCORE_DIGITS = 3;
const MAX_SCORE_DIGITS = 6;
const SCORE_ROUNDING_ERROR = 1e-12;
/** From here on, a score needs no decimals. */
const LARGE_SCORE = 100;

const orMissing = (format) => (value) => (Number.isFinite(value) ? format(value) : MISSING);
const withMinusSign = (text) => text.replace(/^-/, "−");
const wholeNumber = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

/** Formats a whole number, as in "12,345". */
export const formatCount = orMissing(wholeNumber.format);

/** Formats any number to about three digits, with an exponent if it is very small or very large. */
export const formatNumber = orMissing((value) => {
  const magnitude = Math.abs(value);
  if (magnitude && (magnitude < 1e-3 || magnitude >= 1e9)) return withMinusSign(value.toExponential(1));
  const formatter = magnitude >= 1000 ? wholeNumber : threeDigits;
  return withMinusSign(formatter.format(value || 0)); // `|| 0` turns −0 into 0.
});

/** Formats a reward to three digits, as in "0.75" or "0.0123". It takes more if it would read as whole. */
export const formatScore = orMissing((value) => scoreFormatter([value])(value));

/** Makes a formatter for rewards that are shown together, with enough digits to tell them apart. */
export function scoreFormatter(values) {
  const scores = values.filter(Number.isFinite).map(withoutRoundingError);
  const differentScores = new Set(scores.map((score) => roundScore(score, MAX_SCORE_DIGITS))).size;
  for (let digits = MIN_SCORE_DIGITS; ; digits++) {
    const format = alignedFormatter(scores, digits);
    if (digits === MAX_SCORE_DIGITS || new Set(scores.map(format)).size >= differentScores) return format;
  }
}

/** Makes a formatter with the fewest decimals that show each of `scores` to `digits` significant digits. */
function alignedFormatter(scores, digits) {
  const rounded = scores.filter((score) => !needsExponent(score)).map((score) => roundScore(score, digits));
  const decimals = rounded.reduce((most, score) => Math.max(most, countDecimals(score)), 0);
  return orMissing((value) => {
    const score = withoutRoundingError(value);
    if (needsExponent(score)) return withMinusSign(roundScore(score, digits).toExponential());
    return withMinusSign(withDecimals(decimals).format(score));
  });
}

const formatsByDecimals = [];

/** Returns the number format with that many decimals. Each is made once, since making one is slow. */
function withDecimals(decimals) {
  const fraction = { minimumFractionDigits: decimals, maximumFractionDigits: decimals };
  formatsByDecimals[decimals] ??= new Intl.NumberFormat("en", fraction);
  return formatsByDecimals[decimals];
}

const withoutRoundingError = (score) => (Math.abs(score) < SCORE_ROUNDING_ERROR ? 0 : score);
const needsExponent = (score) => score !== 0 && (Math.abs(score) < 1e-4 || Math.abs(score) >= 1e9);

/** Rounds to `digits` significant digits, or to more if only rounding would make the score a whole number. */
function roundScore(score, digits) {
  const roundTo = (precision) => Number(score.toPrecision(precision));
  if (needsExponent(score)) return roundTo(digits);
  const wholeDigits = Math.trunc(Math.abs(score)).toString().length;
  const looksWhole = (precision) => Number.isInteger(roundTo(precision)) && Math.abs(score) < LARGE_SCORE;
  let precision = Math.max(digits, wholeDigits);
  while (precision < MAX_SCORE_DIGITS && looksWhole(precision)) precision++;
  return roundTo(precision);
}

/** Counts the decimals that a rounded score is shown with, which for a small one are at least two. */
function countDecimals(score) {
  const [, decimals = ""] = score.toString().split(".");
  return Math.max(decimals.length, Math.abs(score) < LARGE_SCORE ? 2 : 0);
}

/** Returns the change from one reward to another, which is 0 if they differ only by rounding. */
export const scoreChange = (before, after) => withoutRoundingError(after - before);

/** Formats a change in reward with its sign, as in "+0.25". */
export const formatChange = orMissing((value) =>
  withoutRoundingError(value) < 0 ? formatScore(value) : `+${formatScore(value)}`,
);

/** Formats a fraction as a percentage, with one decimal if it is below 10%. */
export const formatPercent = orMissing((share) => {
  if (share > 0 && share < 0.001) return "<0.1%";
  const decimals = share > 0 && share < 0.0995 ? 1 : 0;
  return `${(100 * share).toFixed(decimals)}%`;
});

/** Formats a number of bytes, as in "5.79 MB". */
export const formatSize = orMissing((bytes) => {
  const units = ["B", "kB", "MB", "GB", "TB", "PB"];
  let power = 0;
  while (Math.abs(bytes) / 1000 ** power >= 999.5 && power < units.length - 1) power++;
  return `${formatNumber(bytes / 1000 ** power)} ${units[power]}`;
});

/** Formats a duration in its two largest units, as in "2 min 5 s". */
export const formatDuration = orMissing((exactSeconds) => {
  const seconds = Math.max(0, Math.round(exactSeconds));
  if (seconds < MINUTE) return `${seconds} s`;
  if (seconds < HOUR) return `${Math.floor(seconds / MINUTE)} min ${seconds % MINUTE} s`;
  if (seconds < DAY) return `${Math.floor(seconds / HOUR)} h ${Math.floor((seconds % HOUR) / MINUTE)} min`;
  return `${formatCount(Math.floor(seconds / DAY))} d ${Math.floor((seconds % DAY) / HOUR)} h`;
});

/** Formats a duration, with fractions of a second if it is under a minute, as in "0.25 s". */
export const formatSeconds = orMissing((seconds) => {
  if (seconds >= MINUTE) return formatDuration(seconds);
  return `${seconds.toFixed(seconds < 1 ? 2 : 1)} s`;
});

/** Formats the time since something happened, as in "5 s ago". */
export const formatAgo = orMissing((seconds) =>
  seconds < 1 ? "just now" : `${formatDuration(seconds)} ago`,
);

/** Formats a count with its noun, as in "1 worker" or "2 workers". */
export const pluralize = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Shortens a peer id to its end, since all ids begin alike. */
export const shortId = (id) => (id.length > 7 ? `…${id.slice(-6)}` : id);

/** Turns a key such as "out_of_date" into a label such as "Out of date". */
export const keyToLabel = (key) => key.charAt(0).toUpperCase() + key.slice(1).replaceAll("_", " ");

/** Adds up an array of numbers. */
export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** Adds up the values of an object. */
export const sumValues = (counts) => sum(Object.values(counts));

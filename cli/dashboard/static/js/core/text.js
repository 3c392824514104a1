// Text from peers is shown, never obeyed.

// The two joiners are left alone: emoji and several scripts need them.
const HIDDEN = /(?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu;
const NAMES = new Map([
  [0, "NUL"],
  [7, "BEL"],
  [8, "BS"],
  [13, "CR"],
  [27, "ESC"],
  [127, "DEL"],
]);

function spell(character) {
  const code = character.codePointAt(0);
  return `⟨${NAMES.get(code) ?? `U+${code.toString(16).toUpperCase().padStart(4, "0")}`}⟩`;
}

/** Spells out control characters, terminal escapes and direction marks. */
export const visible = (text) => text.replace(HIDDEN, spell);

export const oneLine = (text) => visible(text).replaceAll("\n", "↵").replaceAll("\t", "→");

export function clip(text, most) {
  const characters = [...oneLine(text)];
  return characters.length > most ? `${characters.slice(0, most - 1).join("")}…` : characters.join("");
}

/** For Plotly, which reads some HTML in its labels. */
export const inert = (text) => clip(text, 32).replace(/[&<>%$]/g, (each) => `&#${each.charCodeAt(0)};`);

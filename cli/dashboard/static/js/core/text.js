// Making text from peers safe to show, so that it cannot hide, reorder or mark up anything.

// The two zero-width joiners are left alone, since emoji and several scripts need them.
const HIDDEN_CHARACTERS = /(?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu;
const CONTROL_NAMES = new Map([
  [0, "NUL"],
  [7, "BEL"],
  [8, "BS"],
  [13, "CR"],
  [27, "ESC"],
  [127, "DEL"],
]);

function nameCharacter(character) {
  const code = character.codePointAt(0);
  const name = CONTROL_NAMES.get(code) ?? `U+${code.toString(16).toUpperCase().padStart(4, "0")}`;
  return `⟨${name}⟩`;
}

/** Replaces control characters, terminal escapes and direction marks by their names, as in "⟨ESC⟩". */
export const revealHidden = (text) => text.replace(HIDDEN_CHARACTERS, nameCharacter);

/** Reveals hidden characters, and shows line breaks and tabs as arrows. */
export const toOneLine = (text) => revealHidden(text).replaceAll("\n", "↵").replaceAll("\t", "→");

/** Returns `text` as one line of at most `maxLength` characters. */
export function truncate(text, maxLength) {
  const characters = [...toOneLine(text)];
  if (characters.length <= maxLength) return characters.join("");
  return `${characters.slice(0, maxLength - 1).join("")}…`;
}

// A browser may refuse storage. A value then lasts as long as the page.

export function stored(area, name) {
  const key = `rollswarm.${name}`;
  let value = attempt(() => window[area].getItem(key));
  return {
    get: () => value,
    set(next) {
      value = next;
      attempt(() => (next === null ? window[area].removeItem(key) : window[area].setItem(key, next)));
    },
  };
}

function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

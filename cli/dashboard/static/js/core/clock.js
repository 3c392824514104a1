// A worker that posts a message each second. A hidden tab's own timers may fire only once a minute.

setInterval(() => postMessage(null), 1000);

"""The dashboard: a JSON API over the panels of `node.monitor`, and the web pages that show it.

Start with `api` for the server's side, and static/js/main.js for the browser's. The user's guide is
docs/guides/monitoring.md.

| Module | Job |
|---|---|
| `server` | binds the port, makes the token, and runs uvicorn |
| `app` | the FastAPI application: the pages, /healthz and /metrics |
| `api` | the routes under /api/v1 |
| `guard` | checks every request's host, origin, token, rate and size |
| `tabs` | keeps a node's dashboard up until its open tabs know how the node ended |
| `prometheus` | the metrics at /metrics |

The pages are plain ES modules, with no build step. A view is a function that describes elements with `h()`,
and the page is described again whenever anything changes. Peers' text only ever becomes text, never markup.

| In static/ | Job |
|---|---|
| index.html, js/main.js | the entry point, and the list of pages |
| js/core/ | rendering (dom.js), fetching, routing, formatting and the theme |
| js/parts/ | what pages share: the frame, widgets, status badges, the side panel and the order dialog |
| js/overview/ | health, alerts, headline metrics, and charts, which uPlot draws |
| js/peers/, js/trainers/ | a joint run's peers, and its trainers |
| js/learners/ | a share run's learners, and the groups that they exchange |
| js/rollouts/ | training groups token by token, and held-out tasks |
| css/ | the frame and colours (base), shared widgets (parts), each page's own (pages), and paper (print) |
"""

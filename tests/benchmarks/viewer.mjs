// Works the viewer in headless Chromium as a user would, and takes screenshots.
// Usage: node viewer.mjs JOB.json, where the job is { modules, chromium, url, steps }. Prints what went wrong as JSON.

import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";

const job = JSON.parse(readFileSync(process.argv[2], "utf8"));
const { chromium } = createRequire(join(job.modules, "any.js"))("playwright-core");

const HIDE_NOTICES = ".mantine-Notifications-root { display: none }";
const STEPS = {
  wait: (page, seconds) => page.waitForTimeout(1000 * seconds),
  shoot: (page, path) => page.screenshot({ path }),
  shootScene: (page, path) => page.locator("canvas").first().screenshot({ path, style: HIDE_NOTICES }),
  tick: (page, label) => page.getByLabel(label, { exact: true }).click(),
  press: (page, name) => page.getByRole("button", { name }).click(),
  read: (page, text) => page.getByText(text).first().waitFor(),
  async choose(page, label, name) {
    await page.getByLabel(label, { exact: true }).first().click();
    await page.getByRole("option", { name, exact: true }).click();
  },
  async drag(page, x, y, across, down) {
    await page.mouse.move(x, y);
    await page.mouse.down();
    await page.mouse.move(x + across, y + down, { steps: 4 });
    await page.waitForTimeout(300);
    await page.mouse.up();
  },
};

const problems = [];
const browser = await chromium.launch({
  executablePath: job.chromium,
  args: ["--use-angle=swiftshader", "--enable-unsafe-swiftshader"],
});
try {
  const page = await browser.newPage({ viewport: { width: 1200, height: 720 } });
  page.setDefaultTimeout(60_000);
  page.on("pageerror", (error) => problems.push(error.message));
  await page.route(
    (url) => url.origin !== new URL(job.url).origin && !["blob:", "data:"].includes(url.protocol),
    (route) => (problems.push(`request: ${route.request().url()}`), route.abort()),
  );
  await page.goto(`${job.url}?fixedDpr=1`); // else the page halves its size, since drawing in software is slow
  await STEPS.read(page, "Add keyframe");
  for (const [name, ...values] of job.steps) await STEPS[name](page, ...values);
} finally {
  await browser.close();
}
console.log(JSON.stringify({ problems }));

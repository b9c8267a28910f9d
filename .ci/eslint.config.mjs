import js from "@eslint/js";
import globals from "globals";

const markup = ["innerHTML", "outerHTML"].map((name) => `AssignmentExpression[left.property.name="${name}"]`);

export default [
  js.configs.recommended,
  {
    languageOptions: { globals: { ...globals.browser, Plotly: "readonly" } },
    rules: {
      "array-callback-return": "error",
      eqeqeq: ["error", "always", { null: "ignore" }],
      "no-eval": "error",
      "no-implied-eval": "error",
      // The browser has globals of these names, so a missing local variable would pass `no-undef`.
      "no-restricted-globals": ["error", "close", "event", "length", "name", "open", "origin", "status", "top"],
      "no-restricted-syntax": [
        "error",
        {
          selector: [...markup, 'CallExpression[callee.property.name="insertAdjacentHTML"]'].join(", "),
          message: "Stored data must reach the page as text. Build elements with h().",
        },
      ],
      "no-shadow": "error",
      "no-unused-expressions": "error",
      "no-var": "error",
      "prefer-const": "error",
    },
  },
  { files: ["tests/clients/**"], languageOptions: { globals: globals.node } },
];

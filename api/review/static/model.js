// The page that leads from the site's diagnoses to its own model.

import { showAdaptations } from "./adaptations.js";
import { showDiagnoses } from "./diagnoses.js";
import { showValidation } from "./validation.js";

export function enter(signal) {
  showDiagnoses(signal);
  showValidation(signal);
  showAdaptations(signal);
}

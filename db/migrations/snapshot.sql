CREATE TABLE adaptations (
	id INTEGER NOT NULL,
	requested_by TEXT NOT NULL,
	created_at DATETIME NOT NULL,
	report JSON,
	model_checksum TEXT,
	CONSTRAINT pk_adaptations PRIMARY KEY (id)
);
-- next statement
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
-- next statement
INSERT INTO "alembic_version" VALUES('0012');
-- next statement
CREATE TABLE analyses (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	study_id INTEGER NOT NULL,
	batch_id INTEGER NOT NULL,
	is_current BOOLEAN NOT NULL,
	is_copy BOOLEAN NOT NULL,
	status TEXT NOT NULL,
	cause TEXT,
	reason TEXT,
	attempts INTEGER NOT NULL,
	fingerprint TEXT,
	sources JSON,
	incomplete BOOLEAN,
	created_at DATETIME NOT NULL,
	finished_at DATETIME,
	folder TEXT,
	method TEXT,
	model_checksum TEXT,
	pipeline_version TEXT,
	mask TEXT,
	parts_mask TEXT,
	label TEXT,
	caution TEXT,
	threshold DOUBLE,
	tumor_probability DOUBLE,
	tumor_area_mm2 DOUBLE,
	tumor_volume_ml DOUBLE,
	psnr DOUBLE,
	mse DOUBLE,
	core_volume_ml DOUBLE,
	enhancing_volume_ml DOUBLE,
	edema_volume_ml DOUBLE,
	tumor_area_px BIGINT,
	image_area_px BIGINT,
	key_slice BIGINT,
	models JSON,
	seconds JSON,
	probabilities JSON,
	series JSON,
	sequences JSON,
	notes JSON,
	other_findings JSON,
	placement JSON,
	sequence_bits INTEGER,
	outlined_by TEXT,
	model_analysis_id BIGINT,
	features JSON, repeats_id INTEGER, segmenter_version TEXT, classifier_version TEXT, reason_code TEXT, is_shipped_model BOOLEAN, usable_fraction DOUBLE, min_snr DOUBLE, max_motion DOUBLE, series_quality JSON, override_label TEXT, override_source TEXT, original_label TEXT, unreadable_series_count BIGINT, scores_id INTEGER, uncertainty DOUBLE DEFAULT '0' NOT NULL,
	CONSTRAINT fk_analyses_study_id FOREIGN KEY(study_id) REFERENCES studies (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE analysis_scores (
	analysis_id INTEGER NOT NULL,
	version INTEGER NOT NULL,
	directory TEXT NOT NULL,
	content BLOB NOT NULL,
	CONSTRAINT pk_analysis_scores PRIMARY KEY (analysis_id),
	CONSTRAINT fk_analysis_scores_analysis_id FOREIGN KEY(analysis_id) REFERENCES analyses (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE audit (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	at DATETIME NOT NULL,
	actor TEXT NOT NULL,
	action TEXT NOT NULL,
	study_id INTEGER,
	batch_id INTEGER,
	detail JSON NOT NULL
);
-- next statement
CREATE TABLE batches (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	state TEXT NOT NULL,
	method TEXT NOT NULL,
	model_checksum TEXT NOT NULL,
	sources JSON NOT NULL,
	source_count INTEGER NOT NULL,
	roots JSON,
	signature TEXT NOT NULL,
	urgent BOOLEAN NOT NULL,
	local BOOLEAN NOT NULL,
	whole_studies BOOLEAN NOT NULL,
	submitted_by TEXT,
	created_at DATETIME NOT NULL,
	finished_at DATETIME,
	timed_from DATETIME NOT NULL,
	timed_base BIGINT NOT NULL
, threshold DOUBLE DEFAULT '0.5' NOT NULL, settle_seconds DOUBLE, segmenter_digest TEXT, classifier_digest TEXT);
-- next statement
CREATE TABLE changes (
	analysis_id INTEGER NOT NULL,
	patient INTEGER NOT NULL,
	inputs TEXT NOT NULL,
	trend TEXT,
	prior_id BIGINT,
	days BIGINT,
	new_lesions BIGINT,
	vanished_lesions BIGINT,
	nadir_id BIGINT,
	volume_percent DOUBLE,
	enhancing_percent DOUBLE,
	diameters_percent DOUBLE,
	nadir_volume_percent DOUBLE,
	nadir_enhancing_percent DOUBLE,
	nadir_diameters_percent DOUBLE,
	sequences JSON,
	notes JSON, reason TEXT, enhancing_nadir_id BIGINT, baseline_id BIGINT, enhancing_baseline_id BIGINT, volume_ml DOUBLE, prior_volume_ml DOUBLE, enhancing_ml DOUBLE, prior_enhancing_ml DOUBLE, baseline_volume_percent DOUBLE, baseline_enhancing_percent DOUBLE,
	CONSTRAINT pk_changes PRIMARY KEY (analysis_id),
	CONSTRAINT fk_changes_analysis_id FOREIGN KEY(analysis_id) REFERENCES analyses (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE cohort_exports (
	id INTEGER NOT NULL,
	status TEXT,
	format TEXT NOT NULL,
	pseudonymised BOOLEAN NOT NULL,
	channels JSON,
	requested_by TEXT NOT NULL,
	created_at DATETIME NOT NULL,
	expires_at DATETIME,
	directory TEXT NOT NULL,
	tables_part TEXT,
	study_count INTEGER NOT NULL,
	exported_count INTEGER NOT NULL,
	left_out_count INTEGER NOT NULL,
	failed_count INTEGER NOT NULL,
	size_bytes BIGINT NOT NULL,
	CONSTRAINT pk_cohort_exports PRIMARY KEY (id)
);
-- next statement
CREATE TABLE cohort_members (
	export_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	analysis_id INTEGER NOT NULL,
	part TEXT,
	receipt JSON,
	CONSTRAINT pk_cohort_members PRIMARY KEY (export_id, position),
	CONSTRAINT fk_cohort_members_export_id FOREIGN KEY(export_id) REFERENCES cohort_exports (id) ON DELETE CASCADE,
	CONSTRAINT fk_cohort_members_analysis_id FOREIGN KEY(analysis_id) REFERENCES analyses (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE comments (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	study_id INTEGER NOT NULL,
	analysis_id INTEGER NOT NULL,
	author TEXT NOT NULL,
	text TEXT NOT NULL,
	written_at DATETIME NOT NULL,
	CONSTRAINT fk_comments_study_id FOREIGN KEY(study_id) REFERENCES studies (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE "counters" (
	batch_id INTEGER NOT NULL,
	kind TEXT NOT NULL,
	detail TEXT NOT NULL,
	stripe INTEGER NOT NULL,
	amount BIGINT NOT NULL,
	CONSTRAINT pk_tallies PRIMARY KEY (batch_id, kind, detail, stripe)
);
-- next statement
CREATE TABLE diagnoses (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	import_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	kind TEXT NOT NULL,
	digest BIGINT NOT NULL,
	patient_digest BIGINT,
	label TEXT NOT NULL,
	date TEXT,
	CONSTRAINT uq_diagnoses_import_id_position UNIQUE (import_id, position),
	CONSTRAINT fk_diagnoses_import_id FOREIGN KEY(import_id) REFERENCES diagnosis_imports (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE diagnosis_imports (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	name TEXT NOT NULL,
	state TEXT NOT NULL,
	imported_by TEXT NOT NULL,
	imported_at DATETIME NOT NULL,
	withdrawn_by TEXT,
	withdrawn_at DATETIME,
	row_count INTEGER NOT NULL,
	labels JSON NOT NULL,
	causes JSON NOT NULL,
	added_labels JSON NOT NULL
);
-- next statement
CREATE TABLE diagnosis_matches (
	diagnosis_id INTEGER NOT NULL,
	study_id INTEGER NOT NULL,
	is_initial BOOLEAN NOT NULL,
	CONSTRAINT pk_diagnosis_matches PRIMARY KEY (diagnosis_id, study_id),
	CONSTRAINT fk_diagnosis_matches_diagnosis_id FOREIGN KEY(diagnosis_id) REFERENCES diagnoses (id) ON DELETE CASCADE,
	CONSTRAINT fk_diagnosis_matches_study_id FOREIGN KEY(study_id) REFERENCES studies (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE drafts (
	author TEXT NOT NULL,
	study_id INTEGER NOT NULL,
	comment TEXT,
	mask BLOB,
	mask_analysis_id INTEGER,
	mask_has_parts BOOLEAN,
	updated_at DATETIME NOT NULL,
	CONSTRAINT pk_drafts PRIMARY KEY (author, study_id),
	CONSTRAINT fk_drafts_study_id FOREIGN KEY(study_id) REFERENCES studies (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE "file_indexes" (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	place TEXT NOT NULL,
	marks BLOB NOT NULL,
	ignored JSON NOT NULL
, again JSON, upload TEXT);
-- next statement
CREATE TABLE former_ids (
	id INTEGER NOT NULL,
	study_id INTEGER NOT NULL,
	batch_id INTEGER NOT NULL,
	CONSTRAINT pk_former_ids PRIMARY KEY (id),
	CONSTRAINT fk_former_ids_study_id FOREIGN KEY(study_id) REFERENCES studies (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE holds (
	study_id INTEGER NOT NULL,
	reviewer TEXT NOT NULL,
	due DOUBLE NOT NULL,
	CONSTRAINT pk_holds PRIMARY KEY (study_id),
	CONSTRAINT fk_holds_study_id FOREIGN KEY(study_id) REFERENCES studies (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE ignored (
	id INTEGER NOT NULL,
	batch_id INTEGER NOT NULL,
	source TEXT NOT NULL,
	reason TEXT NOT NULL,
	CONSTRAINT pk_ignored PRIMARY KEY (id),
	CONSTRAINT fk_ignored_batch_id FOREIGN KEY(batch_id) REFERENCES batches (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE jobs (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	batch_id INTEGER,
	analysis_id INTEGER,
	patient INTEGER,
	is_shard BOOLEAN NOT NULL,
	stage TEXT NOT NULL,
	state TEXT NOT NULL,
	priority INTEGER NOT NULL,
	backoff INTEGER NOT NULL,
	fencing_token INTEGER NOT NULL,
	failures INTEGER NOT NULL,
	due DOUBLE,
	stalled_since DOUBLE,
	worker TEXT,
	last_error TEXT,
	folder TEXT,
	payload JSON NOT NULL, progress DOUBLE,
	CONSTRAINT uq_jobs_analysis_id UNIQUE (analysis_id),
	CONSTRAINT fk_jobs_batch_id FOREIGN KEY(batch_id) REFERENCES batches (id) ON DELETE CASCADE,
	CONSTRAINT fk_jobs_analysis_id FOREIGN KEY(analysis_id) REFERENCES analyses (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE keys (
	id INTEGER NOT NULL,
	name TEXT NOT NULL,
	role TEXT NOT NULL,
	digest TEXT NOT NULL,
	created_at DATETIME NOT NULL,
	revoked_at DATETIME,
	CONSTRAINT pk_keys PRIMARY KEY (id),
	CONSTRAINT uq_keys_name UNIQUE (name),
	CONSTRAINT uq_keys_digest UNIQUE (digest)
);
-- next statement
CREATE TABLE lesion_embeddings (
	analysis_id INTEGER NOT NULL,
	number INTEGER NOT NULL,
	segmenter_version TEXT NOT NULL,
	embedding BLOB NOT NULL,
	CONSTRAINT pk_lesion_embeddings PRIMARY KEY (analysis_id, number),
	CONSTRAINT fk_lesion_embeddings_analysis_id FOREIGN KEY(analysis_id) REFERENCES analyses (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE lesions (
	analysis_id INTEGER NOT NULL,
	number INTEGER NOT NULL,
	voxels BIGINT,
	volume_ml DOUBLE,
	longest_diameter_px DOUBLE,
	longest_diameter_mm DOUBLE,
	side TEXT,
	centre_ras_mm JSON,
	centre_voxel JSON,
	region TEXT,
	perpendicular_diameter_mm DOUBLE,
	series BIGINT, embedding BLOB,
	CONSTRAINT pk_lesions PRIMARY KEY (analysis_id, number),
	CONSTRAINT fk_lesions_analysis_id FOREIGN KEY(analysis_id) REFERENCES analyses (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE locations (
	batch_id INTEGER NOT NULL,
	study_id INTEGER NOT NULL,
	analysis_id INTEGER NOT NULL,
	sources JSON NOT NULL,
	patient_id TEXT,
	description TEXT,
	reused BOOLEAN NOT NULL, for_review BOOLEAN,
	CONSTRAINT pk_locations PRIMARY KEY (batch_id, study_id),
	CONSTRAINT fk_locations_batch_id FOREIGN KEY(batch_id) REFERENCES batches (id) ON DELETE CASCADE,
	CONSTRAINT fk_locations_study_id FOREIGN KEY(study_id) REFERENCES studies (id) ON DELETE CASCADE,
	CONSTRAINT fk_locations_analysis_id FOREIGN KEY(analysis_id) REFERENCES analyses (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE outbox (
	id TEXT NOT NULL,
	address TEXT NOT NULL,
	subject TEXT NOT NULL,
	subject_id INTEGER NOT NULL,
	created_at DATETIME NOT NULL,
	attempts INTEGER NOT NULL,
	due DOUBLE NOT NULL,
	CONSTRAINT pk_outbox PRIMARY KEY (id)
);
-- next statement
CREATE TABLE pacs_connections (
	pacs TEXT NOT NULL,
	slot INTEGER NOT NULL,
	holder TEXT NOT NULL,
	due DOUBLE NOT NULL,
	CONSTRAINT pk_pacs_connections PRIMARY KEY (pacs, slot)
);
-- next statement
CREATE TABLE parts (
	id INTEGER NOT NULL,
	index_id INTEGER NOT NULL,
	"key" TEXT NOT NULL,
	source TEXT NOT NULL,
	files INTEGER NOT NULL,
	payload BLOB NOT NULL,
	study_uid TEXT,
	patient_id TEXT,
	issuer TEXT,
	accession TEXT,
	date TEXT,
	description TEXT, visit INTEGER, patient_age BIGINT, patient_sex TEXT, manufacturer TEXT, scanner_model TEXT, field_strength_t DOUBLE,
	CONSTRAINT pk_parts PRIMARY KEY (id),
	CONSTRAINT fk_parts_survey_id FOREIGN KEY(index_id) REFERENCES "file_indexes" (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE patient_aliases (
	identifier TEXT NOT NULL,
	namespace TEXT NOT NULL,
	patient INTEGER NOT NULL,
	CONSTRAINT pk_patient_aliases PRIMARY KEY (identifier, namespace),
	CONSTRAINT fk_patient_aliases_patient FOREIGN KEY(patient) REFERENCES patients (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE patients (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	namespace TEXT NOT NULL,
	identifier TEXT NOT NULL,
	pseudonym_namespace TEXT,
	followed BOOLEAN DEFAULT true NOT NULL,
	CONSTRAINT uq_patients_identifier_namespace UNIQUE (identifier, namespace)
);
-- next statement
CREATE TABLE "pending_deletions" (
	id INTEGER NOT NULL,
	folder TEXT NOT NULL,
	due DOUBLE NOT NULL,
	CONSTRAINT pk_litter PRIMARY KEY (id)
);
-- next statement
CREATE TABLE reading_answers (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	reading_id INTEGER NOT NULL,
	study_id INTEGER NOT NULL,
	role TEXT NOT NULL,
	label TEXT,
	actor TEXT NOT NULL,
	recorded_at DATETIME NOT NULL,
	replaces_id INTEGER,
	CONSTRAINT fk_reading_answers_reading_id FOREIGN KEY(reading_id) REFERENCES readings (id) ON DELETE CASCADE,
	CONSTRAINT fk_reading_answers_study_id FOREIGN KEY(study_id) REFERENCES studies (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE reading_participants (
	reading_id INTEGER NOT NULL,
	role TEXT NOT NULL,
	key_name TEXT NOT NULL,
	finished_at DATETIME,
	CONSTRAINT pk_reading_participants PRIMARY KEY (reading_id, role),
	CONSTRAINT fk_reading_participants_reading_id FOREIGN KEY(reading_id) REFERENCES readings (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE reading_studies (
	reading_id INTEGER NOT NULL,
	study_id INTEGER NOT NULL,
	analysis_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	settlement TEXT,
	CONSTRAINT pk_reading_studies PRIMARY KEY (reading_id, study_id),
	CONSTRAINT uq_reading_studies_reading_id_position UNIQUE (reading_id, position),
	CONSTRAINT fk_reading_studies_reading_id FOREIGN KEY(reading_id) REFERENCES readings (id) ON DELETE CASCADE,
	CONSTRAINT fk_reading_studies_study_id FOREIGN KEY(study_id) REFERENCES studies (id) ON DELETE CASCADE,
	CONSTRAINT fk_reading_studies_analysis_id FOREIGN KEY(analysis_id) REFERENCES analyses (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE readings (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	name TEXT NOT NULL,
	state TEXT NOT NULL,
	filters JSON NOT NULL,
	exclusions JSON NOT NULL,
	initial_study_count INTEGER NOT NULL,
	created_by TEXT NOT NULL,
	created_at DATETIME NOT NULL,
	unblinded_at DATETIME,
	ended_at DATETIME
);
-- next statement
CREATE TABLE reference_labels (
	study_id INTEGER NOT NULL,
	label TEXT NOT NULL,
	diagnosis_id INTEGER,
	CONSTRAINT pk_reference_labels PRIMARY KEY (study_id),
	CONSTRAINT fk_reference_labels_study_id FOREIGN KEY(study_id) REFERENCES studies (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE review_requests (
	study_id INTEGER NOT NULL,
	prior_id INTEGER NOT NULL,
	reason TEXT NOT NULL,
	CONSTRAINT pk_review_requests PRIMARY KEY (study_id),
	CONSTRAINT fk_review_requests_study_id FOREIGN KEY(study_id) REFERENCES studies (id) ON DELETE CASCADE,
	CONSTRAINT fk_review_requests_prior_id FOREIGN KEY(prior_id) REFERENCES studies (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE reviews (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	study_id INTEGER NOT NULL,
	analysis_id INTEGER NOT NULL,
	action TEXT NOT NULL,
	actor TEXT NOT NULL,
	recorded_at DATETIME NOT NULL,
	decision TEXT,
	label TEXT,
	reviewer TEXT,
	reviewed_at DATETIME,
	replaces_id INTEGER,
	CONSTRAINT fk_reviews_study_id FOREIGN KEY(study_id) REFERENCES studies (id) ON DELETE CASCADE,
	CONSTRAINT fk_reviews_analysis_id FOREIGN KEY(analysis_id) REFERENCES analyses (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE samples (
	study_id INTEGER NOT NULL,
	CONSTRAINT pk_samples PRIMARY KEY (study_id),
	CONSTRAINT fk_samples_study_id FOREIGN KEY(study_id) REFERENCES studies (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE search_terms (
	study_id INTEGER NOT NULL,
	digest BIGINT NOT NULL,
	CONSTRAINT pk_search_terms PRIMARY KEY (study_id, digest),
	CONSTRAINT fk_search_terms_study_id FOREIGN KEY(study_id) REFERENCES studies (id) ON DELETE CASCADE
)
 WITHOUT ROWID

;
-- next statement
CREATE TABLE set_aside (
	analysis_id INTEGER NOT NULL,
	folder TEXT NOT NULL,
	payload JSON NOT NULL,
	CONSTRAINT pk_set_aside PRIMARY KEY (analysis_id),
	CONSTRAINT fk_set_aside_analysis_id FOREIGN KEY(analysis_id) REFERENCES analyses (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE site_labels (
	name TEXT NOT NULL, position INTEGER DEFAULT '0' NOT NULL,
	CONSTRAINT pk_site_labels PRIMARY KEY (name)
);
-- next statement
CREATE TABLE site_secrets (
	name TEXT NOT NULL,
	value BLOB NOT NULL,
	CONSTRAINT pk_site_secrets PRIMARY KEY (name)
);
-- next statement
CREATE TABLE site_settings (
	name TEXT NOT NULL,
	value TEXT NOT NULL,
	CONSTRAINT pk_site_settings PRIMARY KEY (name)
);
-- next statement
CREATE TABLE studies (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	"key" TEXT,
	shard JSON,
	patient INTEGER,
	source TEXT NOT NULL,
	study_uid TEXT,
	patient_id TEXT,
	issuer TEXT,
	accession TEXT,
	study_date TEXT,
	description TEXT,
	visit INTEGER,
	patient_age BIGINT,
	patient_sex TEXT,
	manufacturer TEXT,
	scanner_model TEXT,
	field_strength_t DOUBLE,
	version INTEGER NOT NULL,
	flagged_series JSON, doubts JSON,
	CONSTRAINT fk_studies_patient FOREIGN KEY(patient) REFERENCES patients (id),
	CONSTRAINT uq_studies_key UNIQUE ("key")
);
-- next statement
CREATE TABLE study_keys (
	"key" TEXT NOT NULL,
	study_key TEXT NOT NULL,
	CONSTRAINT pk_study_keys PRIMARY KEY ("key")
);
-- next statement
CREATE TABLE study_profiles (
	study_id INTEGER NOT NULL,
	profiles JSON NOT NULL,
	CONSTRAINT pk_study_profiles PRIMARY KEY (study_id),
	CONSTRAINT fk_study_profiles_study_id FOREIGN KEY(study_id) REFERENCES studies (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE tombstone_digests (
	digest TEXT NOT NULL,
	tombstone_id INTEGER NOT NULL,
	CONSTRAINT pk_tombstone_digests PRIMARY KEY (digest, tombstone_id),
	CONSTRAINT fk_tombstone_digests_tombstone_id FOREIGN KEY(tombstone_id) REFERENCES tombstones (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE tombstones (
	id INTEGER NOT NULL,
	deleted_at DATETIME NOT NULL,
	deleted_by TEXT NOT NULL,
	CONSTRAINT pk_tombstones PRIMARY KEY (id)
);
-- next statement
CREATE TABLE tool_measurements (
	study_id INTEGER NOT NULL,
	tool TEXT NOT NULL,
	name TEXT NOT NULL,
	value DOUBLE NOT NULL,
	fingerprint TEXT,
	CONSTRAINT pk_tool_measurements PRIMARY KEY (study_id, tool, name),
	CONSTRAINT fk_tool_measurements_study_id FOREIGN KEY(study_id) REFERENCES studies (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE tool_overlaps (
	result_id INTEGER NOT NULL,
	analysis_id INTEGER NOT NULL,
	dice DOUBLE,
	tool_volume_ml DOUBLE,
	other_volume_ml DOUBLE,
	CONSTRAINT pk_tool_overlaps PRIMARY KEY (result_id, analysis_id),
	CONSTRAINT fk_tool_overlaps_result_id FOREIGN KEY(result_id) REFERENCES tool_results (id) ON DELETE CASCADE,
	CONSTRAINT fk_tool_overlaps_analysis_id FOREIGN KEY(analysis_id) REFERENCES analyses (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE tool_results (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	study_id INTEGER NOT NULL,
	analysis_id INTEGER NOT NULL,
	tool TEXT NOT NULL,
	is_current BOOLEAN NOT NULL,
	digest TEXT NOT NULL,
	fingerprint TEXT,
	directory TEXT,
	labels JSON NOT NULL,
	measurements JSON NOT NULL,
	notes JSON NOT NULL,
	mask_analysis_id INTEGER,
	seconds DOUBLE NOT NULL,
	created_at DATETIME NOT NULL,
	CONSTRAINT fk_tool_results_study_id FOREIGN KEY(study_id) REFERENCES studies (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE tool_runs (
	id INTEGER NOT NULL,
	tool TEXT NOT NULL,
	state TEXT NOT NULL,
	use_mask BOOLEAN NOT NULL,
	local BOOLEAN NOT NULL,
	signature TEXT NOT NULL,
	requested_by TEXT NOT NULL,
	created_at DATETIME NOT NULL,
	finished_at DATETIME,
	CONSTRAINT pk_tool_runs PRIMARY KEY (id)
);
-- next statement
CREATE TABLE tool_tasks (
	run_id INTEGER NOT NULL,
	study_id INTEGER NOT NULL,
	status TEXT NOT NULL,
	job_id INTEGER,
	result_id INTEGER,
	reused BOOLEAN,
	mask_use TEXT,
	reason_code TEXT,
	reason TEXT,
	log TEXT,
	CONSTRAINT pk_tool_tasks PRIMARY KEY (run_id, study_id),
	CONSTRAINT fk_tool_tasks_run_id FOREIGN KEY(run_id) REFERENCES tool_runs (id) ON DELETE CASCADE,
	CONSTRAINT fk_tool_tasks_study_id FOREIGN KEY(study_id) REFERENCES studies (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE uploads (
	id INTEGER NOT NULL,
	batch_id INTEGER NOT NULL,
	study_id INTEGER,
	name TEXT NOT NULL,
	folder TEXT,
	created_at DATETIME NOT NULL, purge_due DOUBLE,
	CONSTRAINT pk_uploads PRIMARY KEY (id),
	CONSTRAINT uq_uploads_batch_id UNIQUE (batch_id),
	CONSTRAINT fk_uploads_batch_id FOREIGN KEY(batch_id) REFERENCES batches (id) ON DELETE CASCADE
);
-- next statement
CREATE TABLE workers (
	name TEXT NOT NULL,
	host TEXT NOT NULL,
	pid INTEGER NOT NULL,
	version TEXT NOT NULL,
	stages JSON NOT NULL,
	concurrency INTEGER NOT NULL,
	local BOOLEAN NOT NULL,
	started_at DATETIME NOT NULL,
	due DOUBLE NOT NULL,
	CONSTRAINT pk_workers PRIMARY KEY (name)
);
-- next statement
CREATE INDEX ix_batches_finished_at ON batches (finished_at);
-- next statement
CREATE INDEX ix_batches_signature ON batches (signature);
-- next statement
CREATE INDEX ix_ignored_batch_id_id ON ignored (batch_id, id);
-- next statement
CREATE INDEX ix_parts_key ON parts ("key");
-- next statement
CREATE INDEX ix_audit_study_id_id ON audit (study_id, id);
-- next statement
CREATE INDEX ix_audit_actor_id ON audit (actor, id);
-- next statement
CREATE INDEX ix_audit_action_id ON audit (action, id);
-- next statement
CREATE INDEX ix_outbox_address_due ON outbox (address, due);
-- next statement
CREATE INDEX ix_studies_patient ON studies (patient);
-- next statement
CREATE INDEX ix_studies_study_uid ON studies (study_uid);
-- next statement
CREATE INDEX ix_studies_patient_id ON studies (patient_id);
-- next statement
CREATE INDEX ix_studies_accession ON studies (accession);
-- next statement
CREATE INDEX ix_studies_study_date ON studies (study_date);
-- next statement
CREATE INDEX ix_studies_patient_age ON studies (patient_age);
-- next statement
CREATE INDEX ix_changes_patient ON changes (patient);
-- next statement
CREATE INDEX ix_changes_trend_analysis_id ON changes (trend, analysis_id);
-- next statement
CREATE INDEX ix_comments_study_id ON comments (study_id);
-- next statement
CREATE INDEX ix_study_keys_study_key ON study_keys (study_key);
-- next statement
CREATE INDEX ix_former_ids_study_id ON former_ids (study_id);
-- next statement
CREATE INDEX ix_analyses_study_id ON analyses (study_id);
-- next statement
CREATE INDEX ix_analyses_status_study_id ON analyses (status, study_id);
-- next statement
CREATE INDEX ix_analyses_cause_study_id ON analyses (cause, study_id);
-- next statement
CREATE INDEX ix_analyses_tumor_probability_study_id ON analyses (tumor_probability, study_id);
-- next statement
CREATE INDEX ix_analyses_tumor_volume_ml_study_id ON analyses (tumor_volume_ml, study_id);
-- next statement
CREATE INDEX ix_analyses_sequence_bits_study_id ON analyses (sequence_bits, study_id);
-- next statement
CREATE INDEX ix_locations_study_id ON locations (study_id);
-- next statement
CREATE INDEX ix_locations_analysis_id ON locations (analysis_id);
-- next statement
CREATE INDEX ix_reviews_study_id ON reviews (study_id);
-- next statement
CREATE INDEX ix_reviews_analysis_id ON reviews (analysis_id);
-- next statement
CREATE INDEX ix_reviews_decision ON reviews (decision);
-- next statement
CREATE INDEX ix_uploads_study_id ON uploads (study_id);
-- next statement
CREATE INDEX ix_file_indexes_place ON file_indexes (place);
-- next statement
CREATE INDEX ix_parts_index_id ON parts (index_id);
-- next statement
CREATE UNIQUE INDEX ix_analyses_current ON analyses (study_id) WHERE is_current = true;
-- next statement
CREATE INDEX ix_lesions_region ON lesions (region, analysis_id) WHERE number = 0;
-- next statement
CREATE INDEX ix_lesions_side ON lesions (side, analysis_id) WHERE number = 0;
-- next statement
CREATE INDEX ix_uploads_stored ON uploads (created_at) WHERE folder IS NOT NULL;
-- next statement
CREATE INDEX ix_patient_aliases_patient ON patient_aliases (patient);
-- next statement
CREATE INDEX ix_tombstone_digests_tombstone_id ON tombstone_digests (tombstone_id);
-- next statement
CREATE INDEX ix_uploads_purge_due ON uploads (purge_due) WHERE purge_due IS NOT NULL;
-- next statement
CREATE INDEX ix_analyses_reason_code ON analyses (reason_code, study_id) WHERE reason_code IS NOT NULL;
-- next statement
CREATE INDEX ix_analyses_usable_fraction ON analyses (usable_fraction, study_id) WHERE usable_fraction IS NOT NULL;
-- next statement
CREATE INDEX ix_analyses_min_snr ON analyses (min_snr, study_id) WHERE min_snr IS NOT NULL;
-- next statement
CREATE INDEX ix_analyses_max_motion ON analyses (max_motion, study_id) WHERE max_motion IS NOT NULL;
-- next statement
CREATE INDEX ix_review_requests_prior_id ON review_requests (prior_id);
-- next statement
CREATE INDEX ix_locations_for_review ON locations (batch_id, for_review) WHERE for_review IS NOT NULL;
-- next statement
CREATE INDEX ix_jobs_batch_id_is_shard_state_id ON jobs (batch_id, is_shard, state, id);
-- next statement
CREATE INDEX ix_jobs_patient ON jobs (patient) WHERE patient IS NOT NULL;
-- next statement
CREATE INDEX ix_jobs_state_due ON jobs (state, due);
-- next statement
CREATE INDEX ix_analyses_final_label ON analyses (coalesce(override_label, label), study_id);
-- next statement
CREATE INDEX ix_analyses_final_label_probability ON analyses (coalesce(override_label, label), tumor_probability, study_id);
-- next statement
CREATE INDEX ix_analyses_model_label ON analyses (coalesce(original_label, label), study_id);
-- next statement
CREATE INDEX ix_analyses_flagged ON analyses (study_id) WHERE coalesce(override_label, label) != 'no_tumor';
-- next statement
CREATE INDEX ix_analyses_worklist ON analyses (tumor_probability, study_id) WHERE coalesce(override_label, label) != 'no_tumor';
-- next statement
CREATE INDEX ix_analyses_override_source ON analyses (override_source, study_id) WHERE override_source IS NOT NULL;
-- next statement
CREATE INDEX ix_analyses_unreadable_series ON analyses (id) WHERE unreadable_series_count > 0;
-- next statement
CREATE INDEX ix_search_terms_digest_study_id ON search_terms (digest, study_id);
-- next statement
CREATE INDEX ix_drafts_study_id ON drafts (study_id);
-- next statement
CREATE INDEX ix_reading_studies_study_id ON reading_studies (study_id);
-- next statement
CREATE INDEX ix_reading_studies_analysis_id ON reading_studies (analysis_id);
-- next statement
CREATE INDEX ix_reading_answers_study_id_reading_id_role_id ON reading_answers (study_id, reading_id, role, id);
-- next statement
CREATE INDEX ix_cohort_exports_expires_at ON cohort_exports (expires_at);
-- next statement
CREATE INDEX ix_cohort_members_analysis_id ON cohort_members (analysis_id);
-- next statement
CREATE INDEX ix_diagnoses_digest ON diagnoses (digest);
-- next statement
CREATE INDEX ix_diagnosis_matches_study_id ON diagnosis_matches (study_id);
-- next statement
CREATE INDEX ix_analyses_uncertainty_study_id ON analyses (uncertainty, study_id);
-- next statement
CREATE INDEX ix_tool_runs_finished_at ON tool_runs (finished_at);
-- next statement
CREATE INDEX ix_tool_tasks_study_id ON tool_tasks (study_id);
-- next statement
CREATE INDEX ix_tool_tasks_job_id ON tool_tasks (job_id);
-- next statement
CREATE INDEX ix_tool_tasks_run_id_status_study_id ON tool_tasks (run_id, status, study_id);
-- next statement
CREATE INDEX ix_tool_results_study_id ON tool_results (study_id);
-- next statement
CREATE INDEX ix_tool_results_tool_is_current_study_id ON tool_results (tool, is_current, study_id);
-- next statement
CREATE INDEX ix_tool_measurements_tool_name_value ON tool_measurements (tool, name, value);
-- next statement
CREATE INDEX ix_tool_overlaps_analysis_id ON tool_overlaps (analysis_id);
-- next statement
CREATE VIEW study_results AS
SELECT s.id, s.source, a.status, a.reason, a.label, a.tumor_probability, a.probabilities,
       a.tumor_area_px, a.image_area_px, a.tumor_area_mm2, a.tumor_volume_ml, a.psnr, a.mse,
       (SELECT value FROM site_settings WHERE name = 'artifact_root') || '/' || a.folder || '/' || a.mask AS mask,
       CAST(a.key_slice AS integer) AS key_slice,
       CASE WHEN a.status = 'done' THEN
           (SELECT json_group_array(json_object('voxels', l.voxels, 'volume_ml', json(CASE WHEN l.volume_ml IS NOT NULL THEN printf('%!.17g', l.volume_ml) END), 'longest_diameter_px', json(CASE WHEN l.longest_diameter_px IS NOT NULL THEN printf('%!.17g', l.longest_diameter_px) END), 'longest_diameter_mm', json(CASE WHEN l.longest_diameter_mm IS NOT NULL THEN printf('%!.17g', l.longest_diameter_mm) END), 'side', l.side, 'centre_ras_mm', json(l.centre_ras_mm), 'centre_voxel', json(l.centre_voxel), 'region', l.region, 'perpendicular_diameter_mm', json(CASE WHEN l.perpendicular_diameter_mm IS NOT NULL THEN printf('%!.17g', l.perpendicular_diameter_mm) END), 'series', l.series)) FROM lesions l WHERE l.analysis_id = a.id) END AS lesions,
       a.series, a.notes, a.seconds, a.features, a.method, a.model_checksum, a.batch_id,
       s.study_uid, s.patient_id, s.issuer, s.accession, s.study_date, s.description,
       a.created_at, a.finished_at,
       v.decision AS verdict_decision, v.label AS verdict_label,
       v.reviewer AS verdict_by, v.reviewed_at AS verdict_at,
       a.caution, (SELECT value FROM site_settings WHERE name = 'artifact_root') || '/' || a.folder || '/' || a.parts_mask AS parts_mask,
       a.core_volume_ml, a.enhancing_volume_ml, a.edema_volume_ml, a.other_findings,
       s.patient, a.id AS analysis_id, a.threshold, a.pipeline_version, a.models,
       v.analysis_id AS verdict_analysis_id, a.outlined_by, a.model_analysis_id,
       a.sequences, s.patient_age, s.patient_sex, s.manufacturer, s.scanner_model, s.field_strength_t,
       c.prior_id AS change_prior_id, c.days AS change_days, c.trend AS change_trend,
       c.volume_percent AS change_volume_percent, c.enhancing_percent AS change_enhancing_percent,
       c.diameters_percent AS change_diameters_percent, c.new_lesions AS change_new_lesions,
       c.vanished_lesions AS change_vanished_lesions, c.nadir_id AS change_nadir_id,
       c.nadir_volume_percent AS change_nadir_volume_percent,
       a.segmenter_version, a.classifier_version, a.reason_code, s.doubts,
       a.usable_fraction, a.min_snr, a.max_motion, a.series_quality,
       q.reason AS review_reason, q.prior_id AS review_prior_id,
       c.reason AS change_reason,
       c.volume_ml AS change_volume_ml, c.prior_volume_ml AS change_prior_volume_ml,
       c.enhancing_ml AS change_enhancing_ml, c.prior_enhancing_ml AS change_prior_enhancing_ml,
       c.enhancing_nadir_id AS change_enhancing_nadir_id,
       c.nadir_enhancing_percent AS change_nadir_enhancing_percent,
       c.baseline_id AS change_baseline_id, c.baseline_volume_percent AS change_baseline_volume_percent,
       c.enhancing_baseline_id AS change_enhancing_baseline_id,
       c.baseline_enhancing_percent AS change_baseline_enhancing_percent,
       coalesce(a.override_label, a.label) AS final_label,
       coalesce(a.override_source, CASE WHEN a.label IS NOT NULL THEN 'model' END) AS final_label_source,
       coalesce(a.original_label, a.label) AS model_label, a.unreadable_series_count,
       (SELECT label FROM reference_labels WHERE study_id = s.id) AS reference_label,
       (SELECT coalesce(json_group_object(tool, json(numbers)), '{}') FROM (
            SELECT tool, json_group_object(name, value) AS numbers FROM tool_measurements
            WHERE study_id = s.id AND fingerprint IS a.fingerprint GROUP BY tool
       ) AS tools) AS measurements
FROM studies s
JOIN analyses a ON a.study_id = s.id AND a.is_current = true
LEFT JOIN changes c ON c.analysis_id = a.id AND (SELECT followed FROM patients WHERE id = s.patient)
LEFT JOIN reviews v
    ON v.id = (SELECT max(id) FROM reviews WHERE study_id = s.id) AND v.decision IS NOT NULL
LEFT JOIN review_requests q ON q.study_id = s.id;
-- next statement
DELETE FROM "sqlite_sequence";
-- next statement
INSERT INTO "sqlite_sequence" VALUES('patients',0);
-- next statement
INSERT INTO "sqlite_sequence" VALUES('reviews',0);
-- next statement
INSERT INTO "sqlite_sequence" VALUES('studies',0);
-- next statement
INSERT INTO "sqlite_sequence" VALUES('analyses',0);
-- next statement
INSERT INTO "sqlite_sequence" VALUES('jobs',0);

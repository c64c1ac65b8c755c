"""Steps 5 and 6, `extract_features` and `classify_lesions`: features, then class probabilities."""

from brainsieve.imaging.measuring import measure_noise
from brainsieve.methods import load_method
from brainsieve.methods.site_classifier import predict_study
from brainsieve.models import Model
from brainsieve.pipeline.embeddings import decode_embeddings
from brainsieve.pipeline.records import MeasuredSegmentation
from brainsieve.schema.findings import NO_TUMOR, Prediction
from brainsieve.schema.scores import ExtractedFeatures, StudyScores


def extract_features(segmentation: MeasuredSegmentation, model: Model) -> ExtractedFeatures:
    psnr, mse = measure_noise(segmentation.key_image)
    measurements = segmentation.measurements
    features = load_method(model).extract(
        segmentation.key_image, segmentation.key_mask, segmentation.evidence, measurements.lesions
    )
    return ExtractedFeatures(
        measurements,
        segmentation.placement,
        psnr,
        mse,
        features,
        segmentation.embeddings,
        segmentation.lesion_embeddings,
    )


def classify_lesions(scores: StudyScores, model: Model) -> tuple[ExtractedFeatures, Prediction] | None:
    """Select the segmentation to report at the model's threshold, and classify it.

    That is the fused one, unless only the candidate shows a tumour. Returns None if no series has a lesion
    in the brain, and the study cannot be cleared either.
    """

    def predict(extracted: ExtractedFeatures) -> Prediction:
        embeddings = decode_embeddings(extracted.embeddings)
        return predict_study(model, extracted.features, embeddings, extracted.measurements.lesions)

    if (fused := scores.fused) is None:
        return None
    prediction = predict(fused)
    is_tumor = prediction.label != NO_TUMOR
    if is_tumor and scores.has_flagged_series:
        return fused, prediction
    if scores.candidate is None:
        return None if is_tumor and scores.clearance.blocker else (fused, prediction)
    candidate_prediction = predict(scores.candidate)
    if candidate_prediction.label != NO_TUMOR:
        return scores.candidate, candidate_prediction
    # If `is_tumor`, the highest score was that of a lesion outside the brain or in an implant's rim.
    return fused, candidate_prediction if is_tumor else prediction

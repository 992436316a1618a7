"""The houses' instructions in Hindi and Telugu.

A language model wrote these templates, and no speaker of either language has checked them.
"""

from adageo_jax.sim.houses.instructions import ENGLISH, Phrasebook

# Hindi nouns are in the oblique case, since a postposition always follows.
# fmt: off
_TRANSLATIONS = {
    "left": ("बाईं", "ఎడమ"), "right": ("दाईं", "కుడి"),
    "red": ("लाल", "ఎరుపు"), "blue": ("नीले", "నీలం"), "green": ("हरे", "ఆకుపచ్చ"),
    "yellow": ("पीले", "పసుపు"), "purple": ("बैंगनी", "ఊదా"), "orange": ("नारंगी", "నారింజ"),

    "living room": ("बैठक", "హాలు"),
    "bedroom": ("शयनकक्ष", "పడకగది"),
    "dining room": ("भोजन कक्ष", "భోజనాల గది"),
    "kitchen": ("रसोई", "వంటగది"),
    "library": ("पुस्तकालय", "గ్రంథాలయం"),
    "music room": ("संगीत कक्ष", "సంగీత గది"),
    "workshop": ("कार्यशाला", "పని గది"),
    "gym": ("व्यायामशाला", "వ్యాయామశాల"),
    "playroom": ("खेलने के कमरे", "ఆటల గది"),
    "office": ("दफ़्तर", "కార్యాలయం"),
    "bathroom": ("स्नानघर", "స్నానాల గది"),
    "laundry room": ("कपड़े धोने के कमरे", "బట్టలు ఉతికే గది"),

    # {} is the colour.
    "sofa": ("{} रंग के सोफ़े", "{} రంగు సోఫా"),
    "armchair": ("{} रंग की आरामकुर्सी", "{} రంగు కుర్చీ"),
    "bed": ("{} रंग के पलंग", "{} రంగు మంచం"),
    "counter": ("{} रंग के काउंटर", "{} రంగు కౌంటర్"),
    "cabinet": ("{} रंग की छोटी अलमारी", "{} రంగు అల్మారా"),
    "basket": ("{} रंग की टोकरी", "{} రంగు బుట్ట"),
    "bench": ("{} रंग की बेंच", "{} రంగు బెంచీ"),
    "toy box": ("{} रंग के खिलौनों के डिब्बे", "{} రంగు బొమ్మల పెట్టె"),
    "lamp": ("{} रंग के लैंप", "{} రంగు దీపం"),
    "television": ("टीवी", "టీవీ"),
    "fireplace": ("अंगीठी", "నిప్పుగూడు"),
    "dining table": ("खाने की मेज़", "భోజనాల బల్ల"),
    "sideboard": ("बर्तनों की अलमारी", "పాత్రల అల్మారా"),
    "wardrobe": ("कपड़ों की अलमारी", "బీరువా"),
    "fridge": ("फ़्रिज", "ఫ్రిజ్"),
    "stove": ("चूल्हे", "పొయ్యి"),
    "bathtub": ("नहाने के टब", "స్నానపు తొట్టి"),
    "toilet": ("कमोड", "టాయిలెట్"),
    "sink": ("सिंक", "సింక్"),
    "desk": ("डेस्क", "డెస్క్"),
    "workbench": ("काम की मेज़", "పని బల్ల"),
    "bookcase": ("किताबों की अलमारी", "పుస్తకాల అల్మారా"),
    "piano": ("पियानो", "పియానో"),
    "washing machine": ("वॉशिंग मशीन", "వాషింగ్ మెషిన్"),
    "treadmill": ("ट्रेडमिल", "ట్రెడ్మిల్"),
    "plant": ("पौधे", "మొక్క"),
}
# fmt: on

HINDI = Phrasebook(
    turn_phrases={
        "straight": ["सीधे जाइए", "सीधे आगे चलिए", "सीधे आगे बढ़िए"],
        "left": ["बाएँ मुड़िए", "बाईं ओर जाइए", "बाईं तरफ़ मुड़िए"],
        "right": ["दाएँ मुड़िए", "दाईं ओर जाइए", "दाईं तरफ़ मुड़िए"],
        "around": ["पीछे मुड़िए", "पूरा घूम जाइए"],
    },
    passing_templates=["अपनी {1} ओर {0} को पार कीजिए", "{1} तरफ़ {0} के पास से गुज़रिए"],
    entry_templates=["{} में जाइए", "{} में प्रवेश कीजिए", "दरवाज़े से होकर {} में जाइए"],
    stop_templates=["{} के पास रुक जाइए", "{} के पास इंतज़ार कीजिए", "{} के बगल में रुकिए"],
    start_templates=["", "", "{} में, ", "{} से, "],
    connectives=["", "", "फिर ", "अंदर आकर, "],
    sentence_template="{} और {}।",
    translations={english: hindi for english, (hindi, _) in _TRANSLATIONS.items()},
)
TELUGU = Phrasebook(
    turn_phrases={
        "straight": ["నేరుగా వెళ్ళండి", "నేరుగా ముందుకు నడవండి", "తిన్నగా వెళ్ళండి"],
        "left": ["ఎడమకు తిరగండి", "ఎడమ వైపు వెళ్ళండి", "ఎడమ వైపుకు తిరగండి"],
        "right": ["కుడికి తిరగండి", "కుడి వైపు వెళ్ళండి", "కుడి వైపుకు తిరగండి"],
        "around": ["వెనక్కి తిరగండి", "పూర్తిగా వెనక్కి తిరగండి"],
    },
    passing_templates=["మీ {1} వైపు ఉన్న {0} దాటండి", "{1} వైపు ఉన్న {0} పక్క నుండి వెళ్ళండి"],
    entry_templates=["{}లోకి వెళ్ళండి", "{}లోకి ప్రవేశించండి", "తలుపు గుండా {}లోకి వెళ్ళండి"],
    stop_templates=["{} దగ్గర ఆగండి", "{} దగ్గర వేచి ఉండండి", "{} పక్కన ఆగండి"],
    start_templates=["", "", "{}లో, ", "{} నుండి, "],
    connectives=["", "", "తర్వాత ", "లోపలికి వచ్చాక, "],
    sentence_template="{}, ఆపై {}.",
    translations={english: telugu for english, (_, telugu) in _TRANSLATIONS.items()},
)
PHRASEBOOKS = {"en-US": ENGLISH, "hi-IN": HINDI, "te-IN": TELUGU}
